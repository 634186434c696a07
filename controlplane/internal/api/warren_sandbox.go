package api

import (
	"cmp"
	"net/http"
	"slices"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/leader/sandboxes"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// sandboxRoutes are below /warren/v1.
func (a sandboxAPI) sandboxRoutes() []route {
	return []route{
		{http.MethodPost, "/sandboxes", user, withBody(a.createSandbox)},
		{http.MethodGet, "/sandboxes", user, a.listSandboxes},
		{http.MethodGet, "/sandboxes/{id}", user, a.getSandbox},
		{http.MethodDelete, "/sandboxes/{id}", user, deleteSandbox},
		{http.MethodPost, "/sandboxes/{id}/timeout", user, a.setTimeout},
		{http.MethodPut, "/sandboxes/{id}/egress", user, withBody(a.setEgress)},
		{http.MethodPost, "/sandboxes/{id}/pause", user, a.pause},
		{http.MethodPost, "/sandboxes/{id}/resume", user, withBody(a.resume)},
		{http.MethodPost, "/sandboxes/{id}/fork", user, withBody(a.fork)},
		{http.MethodPost, "/sandboxes/{id}/rollback", user, withBody(a.rollback)},
		{http.MethodPost, "/sandboxes/{id}/snapshots", user, withBody(a.createSnapshot)},
		{http.MethodPost, "/sandboxes/{id}/diff", user, withBody(a.diff)},
		{http.MethodGet, "/live-use", user, a.liveUse},

		{http.MethodGet, "/snapshots", user, a.listSnapshots},
		{http.MethodGet, "/snapshots/{ref}", user, a.getSnapshot},
		{http.MethodDelete, "/snapshots/{ref}", user, a.deleteSnapshot},
		{http.MethodGet, "/snapshots/{ref}/ancestry", user, a.getAncestry},
	}
}

// listedSandbox leaves out the tokens.
func listedSandbox(view state.View, sb state.Sandbox) client.Sandbox {
	pool, _ := view.Pools().OfTemplate(sb.Team, sb.TemplateID)
	w := client.Sandbox{
		ID: sb.ID, Team: sb.Team, TemplateID: sb.TemplateID, TemplateName: sb.TemplateName, PoolID: pool.ID, State: client.SandboxState(sb.Phase),
		Host: sb.Host, Epoch: sb.Epoch, CPUCount: sb.Machine.CPUs, MemoryMB: sb.Machine.MemoryMiB, DiskMB: sb.Machine.DiskMiB,
		Dozing: sb.Dozing, CreatedAt: sb.CreatedAt, Restored: wireRestored(sb.Restored),
	}
	showSettings(&w, sb.Settings)
	if sb.Awake() {
		w.Deadline = sb.Deadline
	}
	if c, ok := view.Capture(sb.Capture); ok && sb.Phase == state.Paused {
		w.Durable, w.DiskOnly = c.Durable(), c.DiskOnly
	}
	if sb.Phase == state.Ended {
		w.End = &client.SandboxEnd{Cause: string(sb.End.Cause), Reason: sb.End.Reason, At: sb.End.At}
	}
	return w
}

func (a sandboxAPI) wireSandbox(sb state.Sandbox) client.Sandbox {
	w := listedSandbox(a.Store.View(), sb)
	w.AccessToken, w.TrafficToken = sb.AccessToken, sb.TrafficToken
	return w
}

func (a sandboxAPI) createSandbox(r request, req client.CreateSandboxRequest) (reply, error) {
	settings, err := readSettings(req)
	if err != nil {
		return reply{}, err
	}
	sb, err := a.create(r, req.Template, settings, req.UniqueMetadata)
	return reply{http.StatusCreated, a.wireSandbox(sb)}, err
}

func (a sandboxAPI) listSandboxes(r request) (reply, error) {
	var filter sandboxFilter
	if err := filter.setPhases(r.URL.Query()["state"], state.Running, state.Paused, state.Ended); err != nil {
		return reply{}, err
	}
	view := a.Store.View()
	found, token, err := a.selectSandboxes(r, view, filter.phases)
	listed := whole(slices.Values(found), func(sb state.Sandbox) client.Sandbox { return listedSandbox(view, sb) })
	listed.NextToken = token
	return ok(listed), err
}

func (a sandboxAPI) getSandbox(r request) (reply, error) {
	view := a.Store.View()
	if sb, _ := view.SandboxByID(r.param("id")); sb.Team == r.team && isRemembered(sb) {
		return ok(a.wireSandbox(sb)), nil
	}
	_, err := view.Sandbox(r.team, r.param("id"))
	return reply{}, err
}

func deleteSandbox(r request) (reply, error) {
	return noContent, r.leader.Sandboxes.Delete(r.team, r.param("id"))
}

func (a sandboxAPI) setTimeout(r request) (reply, error) {
	var req struct {
		TimeoutSeconds *int `json:"timeout_seconds"`
	}
	if err := r.decode(&req); err != nil {
		return reply{}, err
	}
	sb, err := setTimeout(r, "timeout_seconds", req.TimeoutSeconds)
	return ok(a.wireSandbox(sb)), err
}

func (a sandboxAPI) setEgress(r request, req client.Egress) (reply, error) {
	sb, err := a.replaceEgress(r, readEgress(req), warrenFields)
	return ok(a.wireSandbox(sb)), err
}

func (a sandboxAPI) pause(r request) (reply, error) {
	var req struct {
		DiskOnly    bool  `json:"disk_only"`
		WaitDurable *bool `json:"wait_durable"`
	}
	if err := r.decode(&req); err != nil {
		return reply{}, err
	}
	sb, err := r.leader.Sandboxes.Pause(r.Context(), r.team, r.param("id"), req.DiskOnly, req.WaitDurable)
	return ok(a.wireSandbox(sb)), err
}

func (a sandboxAPI) resume(r request, req client.ResumeRequest) (reply, error) {
	timeout, err := secondsOrDefault(req.TimeoutSeconds)
	if err != nil {
		return reply{}, err
	}
	sb, _, err := r.leader.Sandboxes.Connect(r.Context(), r.team, r.param("id"), timeout, req.DiskOnly)
	return ok(a.wireSandbox(sb)), err
}

func (a sandboxAPI) fork(r request, req client.ForkRequest) (reply, error) {
	count := cmp.Or(req.Count, 1)
	timeout, err := secondsOrDefault(req.TimeoutSeconds)
	if err = cmp.Or(err, checkRange("count", count, 1, sandboxes.MaxForks)); err != nil {
		return reply{}, err
	}
	children, err := fork(r, count, timeout)
	return reply{http.StatusCreated, whole(slices.Values(children), func(c sandboxes.Child) client.ForkResult {
		if c.Err != nil {
			return client.ForkResult{Error: wireError(c.Err)}
		}
		return client.ForkResult{Sandbox: new(a.wireSandbox(c.Sandbox))}
	})}, err
}

func (a sandboxAPI) rollback(r request, req client.RollbackRequest) (reply, error) {
	if req.Snapshot == "" {
		return reply{}, invalidf("snapshot is missing")
	}
	sb, err := r.leader.Sandboxes.Rollback(r.Context(), r.team, r.param("id"), req.Snapshot)
	return ok(a.wireSandbox(sb)), err
}

func (a sandboxAPI) wireSnapshot(s state.Snapshot) client.Snapshot {
	view := a.Store.View()
	c, _ := view.Capture(s.Capture)
	w := client.Snapshot{
		ID: s.ID, Team: s.Team, Name: s.Name, Metadata: s.Metadata, SandboxID: s.SandboxID, TemplateID: s.RootTemplateID, PolicyID: s.PolicyID,
		CaptureID: s.Capture, DiskOnly: c.DiskOnly, CreatedAt: s.CreatedAt, ExpiresAt: s.ExpiresAt,
	}
	for parent := range view.Ancestors(s) {
		w.ParentID = parent.ID
		break
	}
	return w
}

func (a sandboxAPI) createSnapshot(r request, req client.CreateSnapshotRequest) (reply, error) {
	s, err := takeSnapshot(r, req.Name, req.DiskOnly)
	return reply{http.StatusCreated, a.wireSnapshot(s)}, err
}

func (a sandboxAPI) listSnapshots(r request) (reply, error) {
	selected, err := a.readSelection(r)
	if err != nil {
		return reply{}, err
	}
	sandbox := r.URL.Query().Get("sandbox_id")
	found, token := search(selected, a.Store.View().Snapshots, snapshotPosition, func(s state.Snapshot) bool {
		return (sandbox == "" || sandbox == s.SandboxID) && hasMetadata(s.Metadata, selected.metadata)
	})
	listed := whole(slices.Values(found), a.wireSnapshot)
	listed.NextToken = token
	return ok(listed), nil
}

func (a sandboxAPI) getSnapshot(r request) (reply, error) {
	s, err := a.Store.View().Snapshot(r.team, r.param("ref"))
	return ok(a.wireSnapshot(s)), err
}

func (a sandboxAPI) deleteSnapshot(r request) (reply, error) {
	return noContent, r.leader.Sandboxes.DeleteSnapshot(r.team, r.param("ref"))
}

func (a sandboxAPI) getAncestry(r request) (reply, error) {
	view := a.Store.View()
	s, err := view.Snapshot(r.team, r.param("ref"))
	return ok(whole(slices.Values(slices.AppendSeq([]state.Snapshot{s}, view.Ancestors(s))), a.wireSnapshot)), err
}
