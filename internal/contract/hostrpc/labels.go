package hostrpc

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// MaxLabels bounds a host's labels, and a selector's.
const MaxLabels = 32

// Labels are what an operator says about a host. As a selector, they are what a host must have.
type Labels map[string]string

var labelPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._/-]{0,62}$`)

// Check returns an rpc.Invalid error, which begins with field, if the labels break a limit.
func (l Labels) Check(field string) error {
	if len(l) > MaxLabels {
		return rpc.Errorf(rpc.Invalid, "%s has %d labels, and may have %d", field, len(l), MaxLabels)
	}
	for _, name := range slices.Sorted(maps.Keys(l)) {
		if !labelPattern.MatchString(name) || !labelPattern.MatchString(l[name]) {
			return rpc.Errorf(rpc.Invalid, "%s has the label %.150q; a name and a value are each 1 to 63 letters, digits and "+
				"characters of ._/-, beginning with a letter or a digit", field, name+"="+l[name])
		}
	}
	return nil
}

// Match reports whether l has all of the selector's labels.
func (l Labels) Match(selector Labels) bool {
	for name, value := range selector {
		if l[name] != value {
			return false
		}
	}
	return true
}

func (l Labels) String() string {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(l)) {
		pairs = append(pairs, name+"="+l[name])
	}
	return strings.Join(pairs, ",")
}
