package api

import (
	"cmp"
	"net/http"
	"slices"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// This file serves what users declare: templates, pools and snapshot policies.

const maxWaitSeconds = 300

// declaredRoutes are below /warren/v1.
func (a declaredAPI) declaredRoutes() []route {
	return []route{
		{http.MethodPost, "/templates", operator, withBody(a.putTemplate)},
		{http.MethodGet, "/templates", user, a.listTemplates},
		{http.MethodGet, "/templates/{ref}", user, a.getTemplate},
		{http.MethodPut, "/templates/{ref}", operator, withBody(a.putTemplate)},
		{http.MethodDelete, "/templates/{ref}", operator, a.deleteTemplate},
		{http.MethodGet, "/templates/{ref}/builds/{id}", operator, a.getBuild},

		{http.MethodDelete, "/images/{ref}", operator, a.evictImage},
		{http.MethodGet, "/registries", operator, a.listRegistries},
		{http.MethodPut, "/registries/{registry}", operator, a.putRegistry},
		{http.MethodDelete, "/registries/{registry}", operator, a.deleteRegistry},

		{http.MethodPost, "/pools", operator, withBody(a.putPool)},
		{http.MethodGet, "/pools", user, a.listPools},
		{http.MethodGet, "/pools/{ref}", user, a.getPool},
		{http.MethodPut, "/pools/{ref}", operator, withBody(a.putPool)},
		{http.MethodDelete, "/pools/{ref}", operator, a.deletePool},

		{http.MethodPost, "/snapshot-policies", operator, a.putPolicy},
		{http.MethodGet, "/snapshot-policies", user, a.listPolicies},
		{http.MethodGet, "/snapshot-policies/{ref}", user, a.getPolicy},
		{http.MethodPut, "/snapshot-policies/{ref}", operator, a.putPolicy},
		{http.MethodDelete, "/snapshot-policies/{ref}", operator, a.deletePolicy},
	}
}

// putStatus is the status of a POST that created something, or of a PUT.
func putStatus(r request, created int) int {
	if r.Method == http.MethodPost {
		return created
	}
	return http.StatusOK
}

func wireBuild(t state.Template, b state.Build) client.Build {
	w := client.Build{ID: b.ID, TemplateID: t.ID, Status: client.BuildReady, Failure: b.Failure, Log: b.Log, StartedAt: b.StartedAt, FinishedAt: b.FinishedAt}
	if b.ID == "" {
		w.Status = client.BuildNone
	} else if b.FinishedAt.IsZero() {
		w.Status = client.BuildRunning
	} else if b.Failure != "" {
		w.Status = client.BuildFailed
	}
	return w
}

func wireTemplate(t state.Template) client.Template {
	r, traits := t.InForce().Recipe, t.InForce().Traits
	w := client.Template{
		ID: t.ID,
		Spec: client.TemplateSpec{
			Name: t.Name, FromTemplate: r.From, Image: r.Image, CPUCount: r.Machine.CPUs, MemoryMB: r.Machine.MemoryMiB, DiskMB: r.Machine.DiskMiB,
			Env: r.Env, Run: r.Run, StartCommand: r.StartCommand, ReadyCommand: r.ReadyCommand, Init: r.Init,
			Dockerfile: r.Dockerfile, Context: r.Context, Target: r.Target, BuildArgs: r.BuildArgs, Drives: mapped(r.Drives, wireDrive), Entrypoint: r.Entrypoint,
			RateLimits: wireRateLimits(r.RateLimits),
		},
		Effective: client.TemplateSettings{
			CPUCount: traits.Machine.CPUs, MemoryMB: traits.Machine.MemoryMiB, DiskMB: traits.Machine.DiskMiB,
			Env: traits.Env, StartCommand: traits.StartCommand, ReadyCommand: traits.ReadyCommand, Init: traits.Init, Drives: mapped(traits.Drives, wireDrive), Entrypoint: traits.Entrypoint,
			RateLimits: wireRateLimits(traits.RateLimits),
		},
		Build: wireBuild(t, t.Latest()), ActiveBuildID: t.Active.ID, CreatedAt: t.CreatedAt, UpdatedAt: t.UpdatedAt,
	}
	if w.Build.Log = ""; len(t.Active.Captures) > 0 {
		w.CaptureID = t.Active.Captures[0]
	}
	return w
}

// wireWithTags is wireTemplate with the template's other tags.
func wireWithTags(view state.View, t state.Template) client.Template {
	w := wireTemplate(t)
	for tagged := range view.Templates().Tags(t) {
		if tagged.ID != t.ID && tagged.Latest().ID != "" {
			tagged.UpdatedAt = term.Latest(tagged.UpdatedAt, tagged.TaggedAt)
			w.Tags = append(w.Tags, wireTemplate(tagged))
		}
	}
	return w
}

func recipeOf(r request, s client.TemplateSpec) (state.Recipe, error) {
	recipe := state.Recipe{
		From: s.FromTemplate, Machine: hostrpc.Machine{CPUs: s.CPUCount, MemoryMiB: s.MemoryMB, DiskMiB: s.DiskMB},
		Env: s.Env, Run: s.Run, StartCommand: s.StartCommand, ReadyCommand: s.ReadyCommand, Init: s.Init,
		Dockerfile: s.Dockerfile, Context: s.Context, Target: s.Target, BuildArgs: s.BuildArgs, Entrypoint: s.Entrypoint,
	}
	var err, badLimits error
	recipe.Drives, err = readDrives(s.Drives)
	recipe.RateLimits, badLimits = readRateLimits(r, s.RateLimits, "")
	err = cmp.Or(checkTemplate(s), addImage(r, s, &recipe), err, badLimits)
	return recipe, err
}

func (a declaredAPI) putTemplate(r request, s client.TemplateSpec) (_ reply, err error) {
	recipe, err := recipeOf(r, s)
	if err != nil {
		return reply{}, err
	}
	var t state.Template
	if r.Method == http.MethodPost {
		t, err = r.leader.Builds.CreateTemplate(r.team, s.Name, recipe)
	} else {
		t, err = r.leader.Builds.UpdateTemplate(r.team, r.param("ref"), s.Name, recipe)
	}
	r.made(t.ID)
	return reply{putStatus(r, http.StatusAccepted), wireTemplate(t)}, err
}

func (a declaredAPI) listTemplates(r request) (reply, error) {
	view := a.Store.View()
	all := slices.AppendSeq(slices.Collect(view.Templates().OfTeam(state.SystemTeam)), view.Templates().OfTeam(r.team))
	slices.SortFunc(all, func(a, b state.Template) int { return cmp.Compare(a.Name, b.Name) })
	return ok(whole(slices.Values(all), func(t state.Template) client.Template { return wireWithTags(view, t) })), nil
}

func (a declaredAPI) getTemplate(r request) (reply, error) {
	view := a.Store.View()
	t, err := view.Templates().Find(r.team, r.param("ref"))
	return ok(wireWithTags(view, t)), err
}

func (a declaredAPI) deleteTemplate(r request) (reply, error) {
	return noContent, r.leader.Builds.DeleteTemplate(r.team, r.param("ref"))
}

func (a declaredAPI) getBuild(r request) (reply, error) {
	id := r.param("id")
	t, err := a.Store.View().Templates().Find(r.team, r.param("ref"))
	wait, badWait := queryNumber(r, "wait", maxWaitSeconds)
	if err = cmp.Or(err, badWait); err != nil {
		return reply{}, err
	}
	if wait > 0 {
		ctx, cancel := a.hold(r, wait)
		defer cancel()
		r.leader.Builds.AwaitBuild(ctx, r.team, t.ID, id)
		if t, err = a.Store.View().Templates().Find(r.team, t.ID); err != nil {
			return reply{}, err
		}
	}
	for _, b := range []state.Build{t.Attempt, t.Active} {
		if b.ID == id {
			return ok(wireBuild(t, b)), nil
		}
	}
	return reply{}, noSuchBuild(t, id)
}

func (a declaredAPI) wirePool(p state.Pool) client.Pool {
	view := a.Store.View()
	w := client.Pool{
		ID: p.ID,
		Spec: client.PoolSpec{
			Name: p.Name, TemplateID: p.TemplateID, Warm: p.Warm, MaxSandboxes: p.MaxSandboxes, SnapshotPolicyID: p.PolicyID,
			AllowOut: p.Egress.Allow, DenyOut: p.Egress.Deny, HostSelector: p.HostSelector, RateLimits: wireRateLimits(p.RateLimits),
		},
		Status: client.PoolStatus{InUse: view.Count(p, state.Running)}, CreatedAt: p.CreatedAt, UpdatedAt: p.UpdatedAt,
	}
	w.Spec.Headers, w.Spec.Proxy = showForward(p.Egress.Forward)
	for sb := range view.SandboxesOf(p, state.Warm) {
		if h := a.Fleet.Status(sb.Host); h.Ready() && !h.Cordoned {
			w.Status.Ready++
		}
	}
	return w
}

func (a declaredAPI) putPool(r request, s client.PoolSpec) (reply, error) {
	forward := readForward(s.Headers, s.Proxy)
	if err := cmp.Or(checkPool(s), checkForward(forward, warrenFields)); err != nil {
		return reply{}, err
	}
	if err := r.leader.Secrets.Admit(r.team, nil, forward); err != nil {
		return reply{}, err
	}
	limits, err := readRateLimits(r, s.RateLimits, s.TemplateID)
	if err != nil {
		return reply{}, err
	}
	p, err := r.leader.Pools.Put(r.param("ref"), state.Pool{
		Team: r.team, Name: s.Name, TemplateID: s.TemplateID, Warm: s.Warm, MaxSandboxes: s.MaxSandboxes, PolicyID: s.SnapshotPolicyID,
		Egress: state.Egress{Allow: s.AllowOut, Deny: s.DenyOut, Forward: forward}, HostSelector: s.HostSelector, RateLimits: limits,
	})
	r.made(p.ID)
	return reply{putStatus(r, http.StatusCreated), a.wirePool(p)}, err
}

func (a declaredAPI) listPools(r request) (reply, error) {
	return ok(whole(a.Store.View().Pools().OfTeam(r.team), a.wirePool)), nil
}

func (a declaredAPI) getPool(r request) (reply, error) {
	p, err := a.Store.View().Pools().Find(r.team, r.param("ref"))
	return ok(a.wirePool(p)), err
}

func (a declaredAPI) deletePool(r request) (reply, error) {
	return noContent, r.leader.Pools.Delete(r.team, r.param("ref"))
}

func wirePolicy(p state.Policy) client.SnapshotPolicy {
	return client.SnapshotPolicy{ID: p.ID, CreatedAt: p.CreatedAt, UpdatedAt: p.UpdatedAt, Spec: client.SnapshotPolicySpec{
		Name: p.Name, Interval: string(p.Interval), KeepLast: p.KeepLast, MaxAge: string(p.MaxAge),
		PauseAfterIdle: string(p.PauseAfterIdle), WaitDurable: p.WaitDurable, QuickPause: p.QuickPause, OnHostLoss: p.OnHostLoss,
	}}
}

func (a declaredAPI) putPolicy(r request) (reply, error) {
	// The spec decodes itself, and would let unknown fields pass.
	type fields client.SnapshotPolicySpec
	var s client.SnapshotPolicySpec
	body := struct {
		*fields
		WaitDurable *bool `json:"wait_durable"`
	}{fields: (*fields)(&s)}
	if err := r.decode(&body); err != nil {
		return reply{}, err
	}
	if wait := body.WaitDurable; wait != nil {
		s.WaitDurable, s.QuickPause = *wait, !*wait
	}
	if err := checkPolicy(s); err != nil {
		return reply{}, err
	}
	p, err := r.leader.Pools.PutPolicy(r.param("ref"), state.Policy{
		Team: r.team, Name: s.Name, Interval: state.Duration(s.Interval), KeepLast: s.KeepLast, MaxAge: state.Duration(s.MaxAge),
		PauseAfterIdle: state.Duration(s.PauseAfterIdle), WaitDurable: s.WaitDurable, QuickPause: s.QuickPause, OnHostLoss: s.OnHostLoss,
	})
	r.made(p.ID)
	return reply{putStatus(r, http.StatusCreated), wirePolicy(p)}, err
}

func (a declaredAPI) listPolicies(r request) (reply, error) {
	return ok(whole(a.Store.View().Pools().Policies(r.team), wirePolicy)), nil
}

func (a declaredAPI) getPolicy(r request) (reply, error) {
	p, err := a.Store.View().Pools().Policy(r.team, r.param("ref"))
	return ok(wirePolicy(p)), err
}

func (a declaredAPI) deletePolicy(r request) (reply, error) {
	return noContent, r.leader.Pools.DeletePolicy(r.team, r.param("ref"))
}
