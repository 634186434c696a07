package api

import (
	"cmp"
	"context"
	"maps"
	"math"
	"net/http"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/plan"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// logPage is the number of lines in one reply.
const logPage = 1000

// Limits on a build's secrets. The limit on a request's body bounds their values.
const (
	maxSecrets       = 64
	maxSecretIDBytes = 256
)

func (a declaredAPI) buildRoutes() []route {
	return []route{
		{http.MethodPost, "/builds", operator, withBody(a.startBuild)},
		{http.MethodGet, "/templates/{ref}/builds/{id}/log", operator, a.getBuildLog},
		{http.MethodGet, "/uploads/{name}", operator, a.getUpload},
		{http.MethodPut, "/uploads/{name}", operator, a.putUpload},
	}
}

func checkDockerfile(s client.TemplateSpec) error {
	switch {
	case s.Dockerfile == "" && (s.Context != "" || s.Target != "" || len(s.BuildArgs) > 0):
		return invalidf("context, target and build_args need a dockerfile")
	case s.Dockerfile == "":
		return nil
	case s.FromTemplate != "" || s.Image != "":
		return invalidf("a dockerfile names its own base, so it cannot go with from_template or image")
	case s.Context != "":
		if err := checkUploadName(s.Context); err != nil {
			return err
		}
	}
	if err := plan.CheckDockerfile(s.Dockerfile, s.Target); err != nil {
		return invalidf("%v", err)
	}
	return checkEnv("build_args", s.BuildArgs)
}

func checkSecrets(req client.BuildRequest) error {
	switch {
	case len(req.Secrets) > 0 && req.Spec.Dockerfile == "":
		return invalidf("secrets need a dockerfile")
	case len(req.Secrets) > maxSecrets:
		return invalidf("there are %d secrets, and the limit is %d", len(req.Secrets), maxSecrets)
	}
	for id := range req.Secrets {
		if id == "" || len(id) > maxSecretIDBytes {
			return invalidf("the ID of a secret must have from 1 to %d bytes", maxSecretIDBytes)
		}
	}
	return nil
}

func (a declaredAPI) startBuild(r request, req client.BuildRequest) (reply, error) {
	recipe, err := recipeOf(r, req.Spec)
	if err := cmp.Or(err, checkSecrets(req)); err != nil {
		return reply{}, err
	}
	recipe.Secrets, recipe.SecretValues = slices.Sorted(maps.Keys(req.Secrets)), req.Secrets
	t, err := r.leader.Builds.Rebuild(r.team, req.Spec.Name, recipe, req.NoCache)
	r.made(t.ID)
	return reply{http.StatusAccepted, wireTemplate(t)}, err
}

func queryNumber(r request, name string, most int) (int, error) {
	n, err := r.number(name, 0)
	return int(n), cmp.Or(err, checkRange(name, int(n), 0, most))
}

// hold returns the context of a long poll, which ends after that many seconds or when this node stops.
func (a *api) hold(r request, seconds int) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(r.Context(), time.Duration(seconds)*time.Second)
	stop := context.AfterFunc(a.Stopping, cancel)
	return ctx, func() { stop(); cancel() }
}

// findBuild returns the build that the route names, and the record of its tag.
func (a *api) findBuild(r request) (state.Template, state.Build, error) {
	view := a.Store.View()
	t, err := view.Templates().Find(r.team, plainRef(r.team, r.param("ref")))
	if err != nil {
		return t, state.Build{}, err
	}
	tagged, b, found := view.Templates().Build(t, r.param("id"))
	if !found {
		return t, b, noSuchBuild(t, r.param("id"))
	}
	return tagged, b, nil
}

func noSuchBuild(t state.Template, id string) error {
	return rpc.Errorf(rpc.NotFound, "build %.100q of template %q was not found; a later one may have replaced it", id, t.Name)
}

func (a declaredAPI) getBuildLog(r request) (reply, error) {
	offset, badOffset := queryNumber(r, "offset", math.MaxInt32)
	wait, badWait := queryNumber(r, "wait", maxWaitSeconds)
	t, b, err := a.findBuild(r)
	if err = cmp.Or(badOffset, badWait, err); err != nil {
		return reply{}, err
	}
	ctx, cancel := a.hold(r, wait)
	defer cancel()
	log := client.BuildLog{Lines: []string{}}
	for _, entry := range r.leader.Builds.BuildLog(ctx, t, b, offset, logPage) {
		log.Lines = append(log.Lines, entry.Text)
	}
	log.Complete = !b.FinishedAt.IsZero() && len(log.Lines) < logPage
	return ok(log), nil
}
