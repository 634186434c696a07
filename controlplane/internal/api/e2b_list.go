package api

import (
	"cmp"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
)

// e2bListRunning is the unversioned listing, which has one page and no paused sandboxes.
func (a e2bAPI) e2bListRunning(r request) (reply, error) {
	metadata, err := parseMetadata(r.URL.Query().Get("metadata"), true)
	if err != nil {
		return reply{}, err
	}
	filter := sandboxFilter{phases: []state.Phase{state.Running}, metadata: metadata}
	items, _ := page(a.Store.View().Sandboxes(r.team, state.Position{}, false), 0, filter.match, sandboxPosition, e2bListedOf)
	return ok(items), nil
}

func (a e2bAPI) e2bList(r request) (reply, error) {
	query, view := r.URL.Query(), a.Store.View()
	p, err := parsePaging(query.Get("limit"), query.Get("nextToken"))
	metadata, badMetadata := parseMetadata(query.Get("metadata"), true)
	filter := sandboxFilter{metadata: metadata}
	filter.setTemplate(view, r.team, query.Get("template"))
	if err = cmp.Or(err, badMetadata, filter.setPhases(query["state"], state.Running, state.Paused)); err != nil {
		return reply{}, err
	}
	if text := query.Get("startedAfter"); text != "" {
		if filter.startedAfter, err = time.Parse(time.RFC3339, text); err != nil {
			return reply{}, invalidf("startedAfter is %.100q, and must be an RFC 3339 time", text)
		}
	}
	order := cmp.Or(query.Get("order"), "desc")
	if order != "asc" && order != "desc" {
		return reply{}, invalidf(`order is %.100q, and must be "asc" or "desc"`, order)
	}
	items, token := page(view.Sandboxes(r.team, p.after, order == "asc"), p.limit, filter.match, sandboxPosition, e2bListedOf)
	return e2bPage(r, items, token), nil
}

func (a e2bAPI) e2bListSnapshots(r request) (reply, error) {
	query := r.URL.Query()
	p, err := parsePaging(query.Get("limit"), query.Get("nextToken"))
	if err != nil {
		return reply{}, err
	}
	sandbox, name := query.Get("sandboxID"), plainRef(r.team, query.Get("name"))
	items, token := page(a.Store.View().Snapshots(r.team, p.after), p.limit, func(s state.Snapshot) bool {
		return (sandbox == "" || sandbox == s.SandboxID) && (name == "" || name == s.Name || name == s.ID)
	}, snapshotPosition, e2bSnapshotOf)
	return e2bPage(r, items, token), nil
}

func e2bPage(r request, items any, token string) reply {
	if token != "" {
		r.w.Header().Set("X-Next-Token", token)
	}
	return ok(items)
}
