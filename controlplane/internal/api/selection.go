package api

import (
	"cmp"
	"iter"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
)

// maxSearched bounds the records that one page of Warren's own API reads.
const maxSearched = 250_000

// maxAgeSeconds keeps older_than within what a time.Duration holds.
const maxAgeSeconds = 100 * 365 * 24 * 60 * 60

// selection is what the listings of sandboxes and of snapshots read from a query in the same way.
type selection struct {
	teams    []string
	metadata map[string]string
	// paging begins no later than older_than allows.
	paging
}

func (a *api) readSelection(r request) (s selection, err error) {
	query := r.URL.Query()
	var badMetadata, badPaging error
	s.metadata, badMetadata = parseMetadata(query.Get("metadata"), false)
	s.paging, badPaging = parsePaging(query.Get("limit"), query.Get("next_token"))
	s.teams, err = a.selectedTeams(r)
	if err = cmp.Or(err, badMetadata, badPaging); err != nil || !query.Has("older_than") {
		return s, err
	}
	age, err := r.number("older_than", 0)
	if err != nil || age < 1 || age > maxAgeSeconds {
		return s, invalidf("older_than is %.100q, and must be a number of seconds from 1 to %d", query.Get("older_than"), maxAgeSeconds)
	}
	// Listings go from the newest to the oldest, and "~" sorts after every ID.
	if newest := time.Now().Add(-time.Duration(age) * time.Second); s.after.ID == "" || s.after.CreatedAt.After(newest) {
		s.after = state.Position{CreatedAt: newest, ID: "~"}
	}
	return s, nil
}

// selectedTeams returns the teams that the query's team or all_teams names, or else the caller's.
func (a *api) selectedTeams(r request) (teams []string, _ error) {
	switch query := r.URL.Query(); {
	case !query.Has("all_teams") && !query.Has("team"):
		return []string{r.team}, nil
	case !query.Has("all_teams"):
		t, err := a.teamFor(r, query.Get("team"))
		return []string{t.Name}, err
	case query.Get("all_teams") != "true" || query.Has("team"):
		return nil, invalidf(`all_teams must be "true", and cannot be given with team`)
	}
	if err := clusterAdmin.check(r.key); err != nil {
		return nil, err
	}
	for t := range a.Store.View().Teams().All() {
		teams = append(teams, t.Name)
	}
	return teams, nil
}

func hasMetadata(has, want map[string]string) bool {
	for k, v := range want {
		if got, ok := has[k]; !ok || got != v {
			return false
		}
	}
	return true
}

// search returns one page of the selected teams' records that match, newest first. Its token is empty if no
// more can match. ofTeam yields a team's records after a position.
func search[R any](s selection, ofTeam func(string, state.Position) iter.Seq[R], position func(R) state.Position, match func(R) bool) (found []R, token string) {
	var last state.Position
	searched := 0
	for r := range mergeTeams(s.teams, func(team string) iter.Seq[R] { return ofTeam(team, s.after) }, position) {
		matches := match(r)
		if searched == maxSearched || matches && len(found) == s.limit {
			return found, pageToken(last)
		}
		if searched, last = searched+1, position(r); matches {
			found = append(found, r)
		}
	}
	return found, ""
}

// mergeTeams merges the teams' listings, each of which is in that order.
func mergeTeams[R any](teams []string, ofTeam func(string) iter.Seq[R], position func(R) state.Position) iter.Seq[R] {
	switch len(teams) {
	case 0:
		return func(func(R) bool) {}
	case 1:
		return ofTeam(teams[0])
	}
	newer := func(a, b state.Position) bool {
		return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID)) > 0
	}
	return func(yield func(R) bool) {
		next, stop := iter.Pull(mergeTeams(teams[len(teams)/2:], ofTeam, position))
		defer stop()
		other, more := next()
		for r := range mergeTeams(teams[:len(teams)/2], ofTeam, position) {
			for ; more && newer(position(other), position(r)); other, more = next() {
				if !yield(other) {
					return
				}
			}
			if !yield(r) {
				return
			}
		}
		for more && yield(other) {
			other, more = next()
		}
	}
}

// selectSandboxes returns the page of sandboxes, in one of the phases, that the request's query selects.
func (a *api) selectSandboxes(r request, view state.View, phases []state.Phase) (_ []state.Sandbox, token string, _ error) {
	s, err := a.readSelection(r)
	if err != nil {
		return nil, "", err
	}
	// Each team has its own names for templates.
	filters := map[string]*sandboxFilter{}
	for _, team := range s.teams {
		filters[team] = &sandboxFilter{phases: phases, metadata: s.metadata}
		filters[team].setTemplate(view, team, r.URL.Query().Get("template"))
	}
	ofTeam := func(team string, after state.Position) iter.Seq[state.Sandbox] {
		return view.Sandboxes(team, after, false)
	}
	found, token := search(s, ofTeam, sandboxPosition, func(sb state.Sandbox) bool { return filters[sb.Team].match(sb) })
	return found, token, nil
}
