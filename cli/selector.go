package cli

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/warren-vm/warren/controlplane/client"
)

// selector holds the flags that choose among sandboxes or snapshots.
type selector struct {
	metadata  wantedPairs
	olderThan seconds
	// template and states are for sandboxes, and sandbox for snapshots.
	template, sandbox string
	states            []string
	team              string
	allTeams          bool
}

// newSelector adds the flags that every selecting command has.
func newSelector(flags *pflag.FlagSet, plural string) *selector {
	s := &selector{metadata: wantedPairs{pairs{}}}
	flags.Var(s.metadata, "metadata", "only "+plural+" with this label (repeatable)")
	flags.Var(age{&s.olderThan}, "older-than", "only "+plural+" that were created at least this long ago, such as 2h or 7d")
	if plural == "snapshots" {
		flags.StringVar(&s.sandbox, "sandbox", "", "only snapshots of the sandbox with this `ID`")
	} else {
		flags.StringVar(&s.template, "template", "", "only sandboxes of this `template`")
	}
	return s
}

// withTeams adds the flags with which a cluster's admin lists what other teams have.
func (s *selector) withTeams(flags *pflag.FlagSet) *selector {
	flags.StringVar(&s.team, "team", "", "list this `team`'s, which needs an admin of the default team")
	flags.BoolVarP(&s.allTeams, "all-teams", "A", false, "list every team's, which needs an admin of the default team")
	return s
}

// narrows reports whether the flags ask for less than all that the team has.
func (s *selector) narrows() bool {
	return len(s.metadata.pairs) > 0 || s.olderThan > 0 || s.template != "" || s.sandbox != ""
}

func (s *selector) sandboxFilter(token string) client.SandboxFilter {
	f := client.SandboxFilter{
		Template: s.template, Metadata: s.metadata.pairs, OlderThan: s.olderThan.duration(), Team: s.team, AllTeams: s.allTeams, NextToken: token,
	}
	for _, state := range s.states {
		f.States = append(f.States, client.SandboxState(state))
	}
	return f
}

func (s *selector) snapshotFilter(token string) client.SnapshotFilter {
	return client.SnapshotFilter{
		SandboxID: s.sandbox, Metadata: s.metadata.pairs, OlderThan: s.olderThan.duration(), Team: s.team, AllTeams: s.allTeams, NextToken: token,
	}
}

// wantedPairs is pairs that must all hold, so that a second value for a key cannot replace the first.
type wantedPairs struct{ pairs }

func (w wantedPairs) Set(text string) error {
	key, value, _ := strings.Cut(text, "=")
	if earlier, ok := w.pairs[key]; ok && earlier != value {
		return fmt.Errorf("%s is already given as %q, and nothing can have both values", key, earlier)
	}
	return w.pairs.Set(text)
}

// refuseEmptyValues is for a command that deletes, where job=$UNSET must not pass for a selector.
func (w wantedPairs) refuseEmptyValues() error {
	for key, value := range w.pairs {
		if value == "" {
			return errors.New("--metadata " + key + "= has no value")
		}
	}
	return nil
}

// metadataCell shows metadata in a table.
func metadataCell(metadata map[string]string) string {
	var list []string
	for _, key := range slices.Sorted(maps.Keys(metadata)) {
		list = append(list, key+"="+metadata[key])
	}
	return brief(strings.Join(list, ","))
}

// withTeamColumn puts the team first if the listing is of all teams.
func withTeamColumn[T any](s *selector, columns []column[T], team func(T) any) []column[T] {
	if !s.allTeams {
		return columns
	}
	return slices.Concat([]column[T]{{"Team", team}}, columns)
}

func allPages[T any](get func(token string) (client.Page[T], error)) ([]T, error) {
	var items []T
	for token := ""; ; {
		page, err := get(token)
		if err != nil {
			return nil, err
		}
		items = append(items, page.Items...)
		if token = page.NextToken; token == "" {
			return items, nil
		}
	}
}
