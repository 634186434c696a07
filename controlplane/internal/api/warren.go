package api

import (
	"iter"
	"net/http"

	"github.com/warren-vm/warren/controlplane/client"
)

// warrenRoutes are below /warren/v1. Package client defines their bodies and statuses.
func (a *api) warrenRoutes() []route {
	return []route{
		{http.MethodPost, "/templates", operator, a.putTemplate},
		{http.MethodGet, "/templates", user, a.listTemplates},
		{http.MethodGet, "/templates/{ref}", user, a.getTemplate},
		{http.MethodPut, "/templates/{ref}", operator, a.putTemplate},
		{http.MethodDelete, "/templates/{ref}", operator, a.deleteTemplate},
		{http.MethodGet, "/templates/{ref}/builds/{id}", operator, a.getBuild},

		{http.MethodDelete, "/images/{ref}", operator, a.evictImage},
		{http.MethodGet, "/registries", operator, a.listRegistries},
		{http.MethodPut, "/registries/{registry}", operator, a.putRegistry},
		{http.MethodDelete, "/registries/{registry}", operator, a.deleteRegistry},

		{http.MethodPost, "/pools", operator, a.putPool},
		{http.MethodGet, "/pools", user, a.listPools},
		{http.MethodGet, "/pools/{ref}", user, a.getPool},
		{http.MethodPut, "/pools/{ref}", operator, a.putPool},
		{http.MethodDelete, "/pools/{ref}", operator, a.deletePool},

		{http.MethodPost, "/snapshot-policies", operator, a.putPolicy},
		{http.MethodGet, "/snapshot-policies", user, a.listPolicies},
		{http.MethodGet, "/snapshot-policies/{ref}", user, a.getPolicy},
		{http.MethodPut, "/snapshot-policies/{ref}", operator, a.putPolicy},
		{http.MethodDelete, "/snapshot-policies/{ref}", operator, a.deletePolicy},

		{http.MethodPost, "/sandboxes", user, a.createSandbox},
		{http.MethodGet, "/sandboxes", user, a.listSandboxes},
		{http.MethodGet, "/sandboxes/{id}", user, a.getSandbox},
		{http.MethodDelete, "/sandboxes/{id}", user, a.deleteSandbox},
		{http.MethodPost, "/sandboxes/{id}/timeout", user, a.setTimeout},
		{http.MethodPost, "/sandboxes/{id}/pause", user, a.pause},
		{http.MethodPost, "/sandboxes/{id}/resume", user, a.resume},
		{http.MethodPost, "/sandboxes/{id}/fork", user, a.fork},
		{http.MethodPost, "/sandboxes/{id}/rollback", user, a.rollback},
		{http.MethodPost, "/sandboxes/{id}/snapshots", user, a.createSnapshot},

		{http.MethodGet, "/snapshots", user, a.listSnapshots},
		{http.MethodGet, "/snapshots/{ref}", user, a.getSnapshot},
		{http.MethodDelete, "/snapshots/{ref}", user, a.deleteSnapshot},
		{http.MethodGet, "/snapshots/{ref}/ancestry", user, a.getAncestry},

		{http.MethodPost, "/cluster/verify", clusterOperator, a.verify},
		{http.MethodPost, "/cluster/collect", clusterOperator, a.collect},
		{http.MethodPost, "/cluster/pause-all", clusterAdmin, a.pauseAll},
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
	var req struct {
		WaitDurable *bool `json:"wait_durable"`
	}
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
