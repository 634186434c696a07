package api

import (
	"cmp"
	"net/http"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/leader"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// hostRoutes are below /warren/v1.
func (a clusterAPI) hostRoutes() []route {
	return []route{
		{http.MethodGet, "/hosts", clusterOperator, a.listHosts},
		{http.MethodGet, "/hosts/{ref}", clusterOperator, a.getHost},
		{http.MethodDelete, "/hosts/{ref}", clusterAdmin, a.removeHost},
		{http.MethodPost, "/hosts/{ref}/cordon", clusterOperator, setStanding(state.Cordoned)},
		{http.MethodPost, "/hosts/{ref}/uncordon", clusterOperator, setStanding(state.InService)},
		{http.MethodPost, "/hosts/{ref}/drain", clusterOperator, setStanding(state.Draining)},
	}
}

func wireHost(l *leader.Leader, h state.Host) client.Host {
	s := l.Hosts.State(h)
	w := client.Host{
		ID: h.ID, Hostname: cmp.Or(s.Hostname, h.Hostname), Address: s.Address, Class: client.HostClass(s.Class), Labels: s.Labels.Given(),
		Ready: s.Ready(), Fault: s.Fault, Cordoned: h.Standing != state.InService, Lost: s.Lost,
		CPUCount: s.CPUs, MemoryMB: s.MemoryMiB, MemoryAvailableMB: s.MemoryAvailableMiB, DiskMB: s.DiskMiB, DiskAvailableMB: s.DiskAvailableMiB,
		Sandboxes: s.LiveVMs(), MaxSandboxes: s.MaxVMs, LastSeenAt: s.SeenAt.UTC(),
	}
	if s.MemoryShort {
		w.ShortOf = append(w.ShortOf, "memory")
	}
	if s.DiskShort {
		w.ShortOf = append(w.ShortOf, "disk")
	}
	if !s.Up() {
		w.Fault, w.Sandboxes = "it does not report", s.Running+s.Warm
	}
	if h.Standing == state.Draining {
		w.Drain = &client.Drain{Done: s.Empty(), Sandboxes: s.Running, Uploads: s.Uploading, Building: s.Building}
		if s.Blocked != nil {
			w.Drain.Blocked = s.Blocked.Error()
		}
	}
	return w
}

func (a clusterAPI) listHosts(r request) (reply, error) {
	return ok(whole(a.Store.View().Hosts().All(), func(h state.Host) client.Host { return wireHost(r.leader, h) })), nil
}

func (a clusterAPI) getHost(r request) (reply, error) {
	h, err := a.Store.View().Hosts().Find(r.param("ref"))
	if err != nil {
		return reply{}, err
	}
	return ok(wireHost(r.leader, h)), nil
}

func (a clusterAPI) removeHost(r request) (reply, error) {
	return noContent, r.leader.Hosts.Remove(r.Context(), r.param("ref"))
}

func setStanding(standing state.Standing) func(request) (reply, error) {
	return withBody(func(r request, _ noFields) (reply, error) {
		h, err := r.leader.Hosts.SetStanding(r.Context(), r.param("ref"), standing)
		if err != nil {
			return reply{}, err
		}
		return ok(wireHost(r.leader, h)), nil
	})
}

func wireRestored(r state.Restored) *client.SandboxRestore {
	if r.Count == 0 {
		return nil
	}
	return new(client.SandboxRestore(r))
}
