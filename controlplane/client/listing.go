package client

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
)

// SandboxFilter selects a page of sandboxes.
type SandboxFilter struct {
	// States defaults to running and paused.
	States []SandboxState
	// Template is a template's ID or name.
	Template string
	// Metadata selects the sandboxes that have all these pairs.
	Metadata map[string]string
	// OlderThan selects the sandboxes that were created at least that long ago, by the server's clock.
	OlderThan time.Duration
	// Team lists another team's sandboxes, and AllTeams every team's. Both are for the cluster's admins.
	Team     string
	AllTeams bool
	// Limit is the size of the page. The default and the maximum are 100.
	Limit int
	// NextToken comes from the previous page.
	NextToken string
}

// Sandboxes returns a page of sandboxes, newest first. Warm ones are not listed. A page also ends once
// 250,000 sandboxes have been searched, so only a missing next_token says that no more match.
//
// GET /warren/v1/sandboxes?state=running,paused&template=&metadata=&older_than=&team=&all_teams=&limit=&next_token=, 200.
func (c *Client) Sandboxes(ctx context.Context, f SandboxFilter) (Page[Sandbox], error) {
	page, err := call[Page[Sandbox]](ctx, c, http.MethodGet, f.query(at("sandboxes")), nil)
	for _, sb := range page.Items {
		if !f.selector().applied(sb.Team, sb.Metadata) {
			return Page[Sandbox]{}, errSelectorIgnored
		}
	}
	return page, err
}

func (f SandboxFilter) selector() selector {
	return selector{metadata: f.Metadata, olderThan: f.OlderThan, team: f.Team, allTeams: f.AllTeams}
}

func (f SandboxFilter) query(r route) route {
	states := make([]string, len(f.States))
	for i, s := range f.States {
		if states[i] = string(s); s == "" {
			r.err = fmt.Errorf("%w: one of the states is empty", ErrInvalid)
		}
	}
	return f.selector().query(r).with("state", strings.Join(states, ",")).with("template", f.Template).paged(f.Limit, f.NextToken)
}

// SnapshotFilter selects a page of snapshots. The fields that [SandboxFilter] has too mean the same here.
type SnapshotFilter struct {
	SandboxID string
	Metadata  map[string]string
	OlderThan time.Duration
	Team      string
	AllTeams  bool
	Limit     int
	NextToken string
}

// Snapshots returns a page of snapshots, newest first. A page also ends once 250,000 snapshots have been
// searched, so only a missing next_token says that no more match.
//
// GET /warren/v1/snapshots?sandbox_id=&metadata=&older_than=&team=&all_teams=&limit=&next_token=, 200.
func (c *Client) Snapshots(ctx context.Context, f SnapshotFilter) (Page[Snapshot], error) {
	sel := selector{metadata: f.Metadata, olderThan: f.OlderThan, team: f.Team, allTeams: f.AllTeams}
	r := sel.query(at("snapshots")).with("sandbox_id", f.SandboxID).paged(f.Limit, f.NextToken)
	page, err := call[Page[Snapshot]](ctx, c, http.MethodGet, r, nil)
	for _, s := range page.Items {
		if !sel.applied(s.Team, s.Metadata) {
			return Page[Snapshot]{}, errSelectorIgnored
		}
	}
	return page, err
}

var errSelectorIgnored = errors.New("the server has ignored the selector, because its release is older than this client's; upgrade the server")

// selector is what the filters of sandboxes and of snapshots have in common.
type selector struct {
	metadata  map[string]string
	olderThan time.Duration
	team      string
	allTeams  bool
}

func (s selector) query(r route) route {
	metadata := url.Values{}
	for key, value := range s.metadata {
		metadata.Set(key, value)
	}
	if s.olderThan < 0 {
		r.err = fmt.Errorf("%w: OlderThan is negative", ErrInvalid)
	} else if s.olderThan > 0 {
		r = r.with("older_than", strconv.FormatInt(int64((s.olderThan-1)/time.Second+1), 10))
	}
	if s.allTeams {
		r = r.with("all_teams", "true")
	}
	return r.with("metadata", metadata.Encode()).with("team", s.team)
}

// applied reports whether a listed item can be from a server that has applied the selector. The first
// release passes over the parameters that it does not know, and the caller may delete all that it lists.
// That release names no item's team.
func (s selector) applied(team string, metadata map[string]string) bool {
	for key, want := range s.metadata {
		if got, ok := metadata[key]; !ok || got != want {
			return false
		}
	}
	return team != "" || s.olderThan == 0 && s.team == "" && !s.allTeams
}
