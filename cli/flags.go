package cli

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// refuseEmptyFlags refuses a flag that was given as an empty string. A command would take it for one
// that was left out, so that `ls --template "$UNSET"` would list every sandbox.
func refuseEmptyFlags(cmd *cobra.Command, _ []string) (err error) {
	cmd.Flags().Visit(func(f *pflag.Flag) {
		if kind, value := f.Value.Type(), f.Value.String(); kind == "string" && value == "" || kind == "stringSlice" && value == "[]" {
			err = fmt.Errorf("--%s is empty; give it a value, or leave it out", f.Name)
		}
	})
	return err
}

// refuseZeroFlags refuses a number below 1, unless the flag's help says what "0 is". A command would
// take a 0 for the default.
func refuseZeroFlags(cmd *cobra.Command, _ []string) (err error) {
	cmd.Flags().Visit(func(f *pflag.Flag) {
		if n, _ := strconv.Atoi(f.Value.String()); f.Value.Type() == "int" && n < 1 && !strings.Contains(f.Usage, "0 is") {
			err = fmt.Errorf("--%s must be at least 1", f.Name)
		}
	})
	return err
}

// seconds is a flag's duration, written as "90s", "5m", "7d" or a bare number of seconds.
type seconds int

func (s *seconds) Type() string { return "duration" }

func (s *seconds) String() string {
	if *s == 0 {
		return "0"
	}
	return s.duration().String()
}

func (s *seconds) Set(text string) error {
	if _, err := strconv.Atoi(text); err == nil {
		text += "s"
	} else if days, err := strconv.ParseUint(strings.TrimSuffix(text, "d"), 10, 16); err == nil {
		text = fmt.Sprintf("%dh", 24*days)
	}
	d, err := time.ParseDuration(text)
	if err != nil || d < time.Second {
		return errors.New("want a duration of a second or more, such as 90s, 5m, 2h or 7d")
	}
	*s = seconds(d / time.Second)
	return nil
}

func (s *seconds) duration() time.Duration { return time.Duration(*s) * time.Second }

// age is a duration that needs its unit, since a delete that read 7 days as 7 seconds would take nearly everything.
type age struct{ *seconds }

func (a age) Set(text string) error {
	if _, err := strconv.Atoi(text); err == nil {
		return errors.New("want a duration with its unit, such as 90s, 2h or 7d")
	}
	return a.seconds.Set(text)
}

// defaultTimeout is the time until a sandbox's deadline.
const defaultTimeout seconds = 300

// pairs is a repeatable KEY=VALUE flag. Commas and quotes in a value are ordinary text.
type pairs map[string]string

func (p pairs) Type() string { return "KEY=VALUE" }

func (p pairs) String() string {
	var list []string
	for _, key := range slices.Sorted(maps.Keys(p)) {
		list = append(list, key+"="+p[key])
	}
	return strings.Join(list, " ")
}

func (p pairs) Set(text string) error {
	key, value, ok := strings.Cut(text, "=")
	if !ok || key == "" {
		return errors.New("want KEY=VALUE")
	}
	p[key] = value
	return nil
}
