package api

import (
	"iter"
	"net/http"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// warrenRoutes are below /warren/v1. Package client defines their bodies and statuses.
func (a *api) warrenRoutes() []route {
	return []route{
		{http.MethodPost, "/templates", a.putTemplate},
		{http.MethodGet, "/templates", a.listTemplates},
		{http.MethodGet, "/templates/{ref}", a.getTemplate},
		{http.MethodPut, "/templates/{ref}", a.putTemplate},
		{http.MethodDelete, "/templates/{ref}", a.deleteTemplate},
		{http.MethodGet, "/templates/{ref}/builds/{id}", a.getBuild},

		{http.MethodDelete, "/images/{ref}", a.evictImage},
		{http.MethodGet, "/registries", a.listRegistries},
		{http.MethodPut, "/registries/{registry}", a.putRegistry},
		{http.MethodDelete, "/registries/{registry}", a.deleteRegistry},

		{http.MethodPost, "/pools", a.putPool},
		{http.MethodGet, "/pools", a.listPools},
		{http.MethodGet, "/pools/{ref}", a.getPool},
		{http.MethodPut, "/pools/{ref}", a.putPool},
		{http.MethodDelete, "/pools/{ref}", a.deletePool},

		{http.MethodPost, "/snapshot-policies", a.putPolicy},
		{http.MethodGet, "/snapshot-policies", a.listPolicies},
		{http.MethodGet, "/snapshot-policies/{ref}", a.getPolicy},
		{http.MethodPut, "/snapshot-policies/{ref}", a.putPolicy},
		{http.MethodDelete, "/snapshot-policies/{ref}", a.deletePolicy},

		{http.MethodPost, "/sandboxes", a.createSandbox},
		{http.MethodGet, "/sandboxes", a.listSandboxes},
		{http.MethodGet, "/sandboxes/{id}", a.getSandbox},
		{http.MethodDelete, "/sandboxes/{id}", a.deleteSandbox},
		{http.MethodPost, "/sandboxes/{id}/timeout", a.setTimeout},
		{http.MethodPost, "/sandboxes/{id}/pause", a.pause},
		{http.MethodPost, "/sandboxes/{id}/resume", a.resume},
		{http.MethodPost, "/sandboxes/{id}/fork", a.fork},
		{http.MethodPost, "/sandboxes/{id}/rollback", a.rollback},
		{http.MethodPost, "/sandboxes/{id}/snapshots", a.createSnapshot},

		{http.MethodGet, "/snapshots", a.listSnapshots},
		{http.MethodGet, "/snapshots/{ref}", a.getSnapshot},
		{http.MethodDelete, "/snapshots/{ref}", a.deleteSnapshot},
		{http.MethodGet, "/snapshots/{ref}/ancestry", a.getAncestry},

		{http.MethodGet, "/hosts", a.listHosts},
		{http.MethodPost, "/cluster/verify", a.verify},
		{http.MethodPost, "/cluster/collect", a.collect},
		{http.MethodPost, "/cluster/pause-all", a.pauseAll},
	}
}

func ok(body any) reply { return reply{http.StatusOK, body} }

// whole converts a listing that has a single page.
func whole[R, W any](records iter.Seq[R], wire func(R) W) client.Page[W] {
	items := []W{}
	for r := range records {
		items = append(items, wire(r))
	}
	return client.Page[W]{Items: items}
}

func (a *api) listHosts(request) (reply, error) {
	return ok(whole(a.Store.View().Hosts(), func(h state.Host) client.Host {
		s := a.Fleet.Status(h.ID)
		w := client.Host{
			ID: h.ID, Hostname: h.Hostname, Address: s.Address, Class: client.HostClass(s.Class), Ready: s.Ready(), Fault: s.Fault,
			CPUCount: s.CPUs, MemoryMB: s.MemoryMiB, MemoryAvailableMB: s.MemoryAvailableMiB, MaxSandboxes: s.MaxVMs, LastSeenAt: s.SeenAt.UTC(),
		}
		if s.Hostname != "" {
			w.Hostname = s.Hostname
		}
		if !s.Up() {
			w.Fault = "it does not report"
		}
		for _, vm := range s.VMs {
			if vm.End == nil {
				w.Sandboxes++
			}
		}
		return w
	})), nil
}

func (a *api) verify(r request) (reply, error) {
	if err := r.decode(&struct{}{}); err != nil {
		return reply{}, err
	}
	result, captures, err := r.leader.Verify(r.Context())
	w := client.VerifyResult{Captures: captures, Layers: result.Layers, Bytes: result.Bytes}
	view := a.Store.View()
	for _, p := range result.Problems {
		w.Problems = append(w.Problems, client.VerifyProblem{CaptureID: p.Capture, UsedBy: view.CaptureUsers(p.Capture), Object: p.Object, Message: p.Message})
	}
	return ok(w), err
}

func (a *api) collect(r request) (reply, error) {
	if err := r.decode(&struct{}{}); err != nil {
		return reply{}, err
	}
	result, err := r.leader.Collect(r.Context())
	return ok(client.CollectResult{Objects: result.Objects, Bytes: result.Bytes}), err
}

func (a *api) pauseAll(r request) (reply, error) {
	var req client.PauseAllRequest
	if err := r.decode(&req); err != nil {
		return reply{}, err
	}
	paused, failed := r.leader.PauseAll(r.Context(), req.WaitDurable)
	w := client.PauseAllResult{Paused: paused, Failed: map[string]string{}}
	for id, err := range failed {
		w.Failed[id] = err.Error()
	}
	return ok(w), nil
}
