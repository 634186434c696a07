package leader

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// This file holds what users do around builds: uploads, builds by name, reservations and tags.

// uploadMargin is how long an upload that was called present must still last.
const uploadMargin = 6 * time.Hour

// HasUpload reports whether a build that starts soon will find the team's upload.
func HasUpload(view state.View, team, name string) bool {
	upload, ok := view.Cached(team, state.UploadKey(name))
	return ok && time.Until(upload.ExpiresAt) > uploadMargin
}

// Upload streams a tar or a gzipped tar to a host, and returns once it is in the store. It may go on
// reading the body for a moment after an error.
func (l *Leader) Upload(ctx context.Context, team, name string, body io.Reader) error {
	host, err := l.anyHost(ctx)
	if err != nil {
		return err
	}
	capture := state.Capture{ID: ids.New(ids.Built), Team: team, DiskOnly: true}
	defer l.expect(host, capture.ID)()
	reply, err := l.hostClient(host).Post(ctx, hostrpc.UploadPath+capture.ID, body)
	if errors.Is(err, rpc.Invalid) {
		return err
	} else if err != nil {
		return hostError("store the upload", host, err)
	}
	_ = reply.Close()
	capture.CreatedAt = now()
	return l.log.Apply(state.AddUpload{Name: name, Capture: capture})
}

func (l *Leader) hostClient(host string) rpc.Client {
	return rpc.Client{HTTP: &http.Client{Transport: l.fleet.Transport(host)}, Base: "https://" + host}
}

// expireCached is the duty that drops unused layers and uploads.
func (l *Leader) expireCached(view state.View, at time.Time) time.Time {
	for first := range view.CachedByExpiry() {
		if first.ExpiresAt.After(at) {
			return first.ExpiresAt
		}
		l.jobs.start("expire the build cache", func() error { return l.log.Apply(state.ExpireCached{At: now()}) })
		break
	}
	return time.Time{}
}

// Rebuild builds the team's template of that name even if its recipe is unchanged, and creates it if
// there is none.
func (l *Leader) Rebuild(team, name string, r state.Recipe, noCache bool) (state.Template, error) {
	view := l.store.View()
	build, err := newBuild(view, team, r)
	if err != nil {
		return state.Template{}, err
	}
	build.NoCache = noCache
	l.images.lend(build)
	t, err := view.Template(team, name)
	if err != nil || t.Name != name {
		t = state.Template{ID: ids.New(ids.Template), Team: team, Name: name, Attempt: build, CreatedAt: build.StartedAt, UpdatedAt: build.StartedAt}
		return t, l.log.Apply(state.AddTemplate{Template: t})
	}
	t.Attempt, t.UpdatedAt = build, build.StartedAt
	return t, l.log.Apply(state.UpdateTemplate{Team: team, ID: t.ID, Name: name, Build: build, At: build.StartedAt})
}

// ReserveBuild gives the template of that name, which it creates if need be, a build that waits for
// StartBuild. It returns the build's ID.
func (l *Leader) ReserveBuild(team, name string, r state.Reservation) (state.Template, string, error) {
	r.BuildID = uuid.NewString()
	if err := l.log.Apply(state.ReserveBuild{Team: team, Name: name, NewID: ids.New(ids.Template), Reservation: r, At: now()}); err != nil {
		return state.Template{}, "", err
	}
	for t := range l.store.View().Templates(team) {
		if t.Name == name {
			return t, r.BuildID, nil
		}
	}
	return state.Template{}, "", state.ErrBuildGone
}

// StartBuild gives a reserved build its recipe.
func (l *Leader) StartBuild(team, ref, buildID string, r state.Recipe, noCache bool) error {
	view := l.store.View()
	t, err := view.Template(team, ref)
	if err != nil {
		return err
	}
	if _, _, started := view.Build(t, buildID); started {
		return rpc.Errorf(rpc.Conflict, "the build has already started")
	}
	i := slices.IndexFunc(t.Reservations, func(r state.Reservation) bool { return r.BuildID == buildID })
	if i < 0 {
		return state.ErrNotReserved
	}
	r.Machine, r.FreeDiskMiB = t.Reservations[i].Machine, t.Reservations[i].FreeDiskMiB
	build, err := newBuild(view, team, r)
	if err != nil {
		return err
	}
	build.ID, build.NoCache = buildID, noCache
	l.images.lend(build)
	return l.log.Apply(state.StartReserved{Team: team, TemplateID: t.ID, Build: build})
}

// AssignTags points tags at the build that ref starts, and returns that build's ID.
func (l *Leader) AssignTags(team, ref string, tags []string) (string, error) {
	t, err := l.store.View().Template(team, ref)
	if err != nil {
		return "", err
	}
	if t.Active.ID == "" {
		return "", rpc.Errorf(rpc.NotFound, "template %q has no finished build to tag", t.Name)
	}
	return t.Active.ID, l.log.Apply(state.AssignTags{Team: team, Source: t.ID, BuildID: t.Active.ID, Tags: tags, At: now()})
}

// RemoveTags deletes a template's tags. Their sandboxes live on.
func (l *Leader) RemoveTags(team, ref string, tags []string) error {
	t, err := l.store.View().Template(team, ref)
	if err != nil {
		return err
	}
	return l.log.Apply(state.RemoveTags{Team: team, TemplateID: t.ID, Tags: tags, At: now()})
}
