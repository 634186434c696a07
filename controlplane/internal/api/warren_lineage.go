package api

import (
	"cmp"
	"iter"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/archive"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// findNode returns one of the team's sandboxes or snapshots. One whose record is no longer kept is found, with only
// its ID and team, for as long as a child names it.
func findNode(reader *archive.Reader, team, id string) (s archive.Subject, found bool) {
	if ids.Snapshot.Names(id) {
		s, found = reader.FindSnapshot(team, id)
	} else if ids.Sandbox.Names(id) {
		s, found = reader.FindSandbox(id)
	}
	if found && belongs(reader.View, s, team) {
		return s, true
	}
	s = archive.Subject{ID: id, Labels: archive.Labels{Team: team}}
	return s, hasChildren(reader, s)
}

func childrenOf(reader *archive.Reader, s archive.Subject, after state.Position) iter.Seq[archive.Subject] {
	return func(yield func(archive.Subject) bool) {
		for child := range reader.Children(s, after) {
			if belongs(reader.View, child, s.Team) && !yield(child) {
				return
			}
		}
	}
}

func hasChildren(reader *archive.Reader, s archive.Subject) bool {
	for range childrenOf(reader, s, state.Position{}) {
		return true
	}
	return false
}

func wireNode(s archive.Subject, hasChildren bool) client.LineageNode {
	w := client.LineageNode{
		ID: s.ID, Kind: "sandbox", State: string(s.Phase), ParentID: s.Parent, Name: s.TemplateName,
		Metadata: s.Metadata, CreatedAt: s.CreatedAt, End: wireEnd(s.End), HasChildren: hasChildren,
	}
	if s.IsSnapshot() {
		w.Kind, w.Name, w.State = "snapshot", s.Name, cmp.Or(string(s.End.Cause), "stored")
	}
	if s.CreatedAt.IsZero() {
		w.State = "forgotten"
	}
	return w
}

const nodeKind = "sandbox or snapshot"

func (a recordAPI) getLineage(r request) (reply, error) {
	p, err := parsePaging(r.URL.Query().Get("limit"), r.URL.Query().Get("next_token"))
	if err != nil {
		return reply{}, err
	}
	// The token names the ancestor that the page begins with.
	reader, id := a.Archive.Read(), cmp.Or(p.after.ID, r.param("id"))
	s, found := findNode(reader, r.team, id)
	if !found {
		return reply{}, reader.NotFound(nodeKind, id)
	}
	page := client.LineagePage{Items: []client.LineageNode{wireNode(s, hasChildren(reader, s))}}
	for s.Parent != "" && page.NextToken == "" {
		if len(page.Items) == p.limit {
			page.NextToken = pageToken(state.Position{ID: s.Parent})
		} else {
			s, _ = findNode(reader, r.team, s.Parent)
			page.Items = append(page.Items, wireNode(s, true))
		}
	}
	if s.CreatedAt.IsZero() {
		page.Missing = reader.Missing(time.Time{})
	}
	return ok(page), reader.Err()
}

func (a recordAPI) listChildren(r request) (reply, error) {
	p, err := parsePaging(r.URL.Query().Get("limit"), r.URL.Query().Get("next_token"))
	if err != nil {
		return reply{}, err
	}
	reader := a.Archive.Read()
	s, found := findNode(reader, r.team, r.param("id"))
	if !found {
		return reply{}, reader.NotFound(nodeKind, r.param("id"))
	}
	items, token := page(childrenOf(reader, s, p.after), p.limit, func(archive.Subject) bool { return true }, archive.Subject.Position,
		func(child archive.Subject) client.LineageNode { return wireNode(child, hasChildren(reader, child)) })
	return ok(client.LineagePage{Items: items, NextToken: token, Missing: reader.Missing(s.CreatedAt)}), reader.Err()
}
