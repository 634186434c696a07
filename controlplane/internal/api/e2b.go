package api

import (
	"cmp"
	"errors"
	"net/http"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/leader/sandboxes"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Default timeouts of E2B's routes, in seconds.
const (
	legacyTimeout = 15
	v2Timeout     = 300
)

func (a e2bAPI) e2bRoutes() []route {
	return []route{
		{http.MethodPost, "/sandboxes", user, a.e2bCreate(legacyTimeout)},
		{http.MethodPost, "/v2/sandboxes", user, a.e2bCreate(v2Timeout)},
		{http.MethodGet, "/sandboxes", user, a.e2bListRunning},
		{http.MethodGet, "/v2/sandboxes", user, a.e2bList},
		{http.MethodGet, "/sandboxes/metrics", user, a.e2bLatestMetrics},
		{http.MethodGet, "/sandboxes/{id}", user, a.e2bGet},
		{http.MethodGet, "/sandboxes/{id}/metrics", user, a.e2bMetrics},
		{http.MethodGet, "/sandboxes/{id}/logs", user, a.e2bLogs},
		{http.MethodGet, "/v2/sandboxes/{id}/logs", user, a.e2bLogsV2},
		{http.MethodPost, "/sandboxes/{id}/refreshes", user, a.e2bRefresh},
		{http.MethodDelete, "/sandboxes/{id}", user, deleteSandbox},
		{http.MethodPost, "/sandboxes/{id}/connect", user, a.e2bConnect},
		{http.MethodPost, "/v2/sandboxes/{id}/connect", user, a.e2bConnect},
		{http.MethodPost, "/sandboxes/{id}/timeout", user, a.e2bSetTimeout},
		{http.MethodPost, "/sandboxes/{id}/pause", user, a.e2bPause},
		{http.MethodPost, "/sandboxes/{id}/resume", user, a.e2bResume},
		{http.MethodPost, "/sandboxes/{id}/fork", user, a.e2bFork},
		{http.MethodPut, "/sandboxes/{id}/network", user, a.e2bSetNetwork},
		{http.MethodPut, "/sandboxes/{id}/paused-retention", user, a.e2bSetRetention},
		{http.MethodPost, "/sandboxes/{id}/snapshots", user, a.e2bSnapshot},
		{http.MethodGet, "/snapshots", user, a.e2bListSnapshots},
		{http.MethodDelete, "/templates/{ref}", user, a.e2bDeleteTemplate},
	}
}

// plainRef is for the routes that name a template or a snapshot, and never an image.
func plainRef(team, ref string) string { return state.PlainName(team, ref) }

func (a e2bAPI) e2bCreate(defaultTimeout int) func(request) (reply, error) {
	return func(r request) (reply, error) {
		template, s, err := readE2BSettings(r, defaultTimeout)
		if err != nil {
			return reply{}, err
		}
		sb, err := a.create(r, template, s, "")
		return reply{http.StatusCreated, a.e2bSandbox(sb)}, err
	}
}

func (a e2bAPI) e2bGet(r request) (reply, error) {
	view := a.Store.View()
	sb, err := view.Sandbox(r.team, r.param("id"))
	return ok(a.e2bDetail(view, sb)), err
}

func (a e2bAPI) e2bConnect(r request) (reply, error) {
	n, memory := v2Timeout, true
	var size e2bSize
	if err := r.decodeFields(fields{"timeout": &n, "memory": &memory, "cpuCount": &size.cpus, "memoryMB": &size.memoryMiB}); err != nil {
		return reply{}, err
	}
	return a.connect(r, n, memory, size)
}

func (a e2bAPI) connect(r request, timeoutSeconds int, memory bool, size e2bSize) (reply, error) {
	timeout, badTimeout := seconds("timeout", timeoutSeconds)
	sb, err := a.Store.View().Sandbox(r.team, r.param("id"))
	if err = cmp.Or(badTimeout, err, size.checkResume(sb)); err != nil {
		return reply{}, err
	}
	sb, resumed, err := r.leader.Sandboxes.Connect(r.Context(), r.team, r.param("id"), timeout, !memory)
	if resumed {
		return reply{http.StatusCreated, a.e2bSandbox(sb)}, err
	}
	return ok(a.e2bSandbox(sb)), err
}

// e2bResume is the route that clients used before connect. It refuses a sandbox that runs.
func (a e2bAPI) e2bResume(r request) (reply, error) {
	n, memory := legacyTimeout, true
	var autoPause *bool
	var size e2bSize
	if err := r.decodeFields(fields{"timeout": &n, "memory": &memory, "autoPause": &autoPause, "cpuCount": &size.cpus, "memoryMB": &size.memoryMiB}); err != nil {
		return reply{}, err
	}
	switch sb, err := a.Store.View().Sandbox(r.team, r.param("id")); {
	case err != nil:
		return reply{}, err
	case sb.Phase == state.Running:
		return reply{}, rpc.Errorf(rpc.Conflict, "sandbox %q is already running", sb.ID)
	case autoPause != nil && *autoPause != sb.AutoPause:
		return reply{}, invalidf("autoPause is set when a sandbox is created, and cannot be changed")
	}
	answer, err := a.connect(r, n, memory, size)
	answer.status = http.StatusCreated
	return answer, err
}

func (a e2bAPI) e2bSetTimeout(r request) (reply, error) {
	var n *int
	if err := r.decodeFields(fields{"timeout": &n}); err != nil {
		return reply{}, err
	}
	_, err := setTimeout(r, "timeout", n)
	if errors.Is(err, rpc.Conflict) {
		err = rpc.Errorf(rpc.NotFound, "%v", err) // the only failure that clients expect here
	}
	return noContent, err
}

// e2bRefresh is the route that clients used before timeout. It only ever extends the deadline.
func (a e2bAPI) e2bRefresh(r request) (reply, error) {
	n := legacyTimeout
	if err := r.decodeFields(fields{"duration": &n}); err != nil {
		return reply{}, err
	}
	timeout, badDuration := seconds("duration", n)
	sb, err := a.Store.View().Sandbox(r.team, r.param("id"))
	if err = cmp.Or(badDuration, err); err != nil {
		return reply{}, err
	}
	if !sb.Awake() {
		return reply{}, rpc.Errorf(rpc.NotFound, "sandbox %q is paused", sb.ID)
	}
	if time.Until(sb.Deadline) < timeout {
		_, err = r.leader.Sandboxes.SetTimeout(r.Context(), r.team, sb.ID, timeout)
	}
	return noContent, err
}

func (a e2bAPI) e2bPause(r request) (reply, error) {
	memory := true
	if err := r.decodeFields(fields{"memory": &memory}); err != nil {
		return reply{}, err
	}
	_, err := r.leader.Sandboxes.Pause(r.Context(), r.team, r.param("id"), !memory, nil)
	return noContent, err
}

func (a e2bAPI) e2bFork(r request) (reply, error) {
	// Current clients leave the timeout out, and expect the default of a create.
	count, n := 1, v2Timeout
	if err := r.decodeFields(fields{"count": &count, "timeout": &n}); err != nil {
		return reply{}, err
	}
	timeout, err := seconds("timeout", n)
	if err = cmp.Or(err, checkRange("count", count, 1, sandboxes.MaxForks)); err != nil {
		return reply{}, err
	}
	children, err := fork(r, count, timeout)
	results := make([]struct {
		Sandbox *e2bSandbox   `json:"sandbox,omitempty"`
		Error   *client.Error `json:"error,omitempty"`
	}, len(children))
	for i, c := range children {
		if c.Err != nil {
			results[i].Error = wireError(c.Err)
		} else {
			results[i].Sandbox = new(a.e2bSandbox(c.Sandbox))
		}
	}
	return reply{http.StatusCreated, results}, err
}

func (a e2bAPI) e2bSetNetwork(r request) (reply, error) {
	var egress state.Egress
	var forward e2bForward
	internet := true
	f := egressFields(&egress, &forward)
	f["allow_internet_access"] = &internet
	if err := r.decodeFields(f); err != nil {
		return reply{}, err
	}
	egress.NoInternet, egress.Forward = !internet, forward.read()
	_, err := a.replaceEgress(r, egress, e2bFields)
	return noContent, err
}

func (a e2bAPI) e2bSnapshot(r request) (reply, error) {
	name, memory := "", true
	if err := r.decodeFields(fields{"name": &name, "memory": &memory}); err != nil {
		return reply{}, err
	}
	s, err := takeSnapshot(r, plainRef(r.team, name), !memory)
	return reply{http.StatusCreated, e2bSnapshotOf(s)}, err
}

func (a e2bAPI) e2bDeleteTemplate(r request) (reply, error) {
	ref := plainRef(r.team, r.param("ref"))
	err := r.leader.Sandboxes.DeleteSnapshot(r.team, ref)
	if !errors.Is(err, rpc.NotFound) {
		return noContent, err
	}
	// Users may delete snapshots, which E2B's clients do here, and not templates.
	if _, err := a.Store.View().Templates().Find(r.team, ref); err != nil {
		return reply{}, err
	}
	if err := operator.check(r.key); err != nil {
		return reply{}, err
	}
	return noContent, r.leader.Builds.DeleteTemplate(r.team, ref)
}
