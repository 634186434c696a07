package builds

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// uploadMargin is how long an upload that was called present must still last.
const uploadMargin = 6 * time.Hour

// HasUpload reports whether a build that starts soon will find the team's upload.
func HasUpload(view state.View, team, name string) bool {
	upload, ok := view.Templates().Cached(team, state.UploadKey(name))
	return ok && time.Until(upload.ExpiresAt) > uploadMargin
}

// Upload streams a tar or a gzipped tar to a host, and returns once it is in the store. It may go on
// reading the body for a moment after an error.
func (o *Owner) Upload(ctx context.Context, team, name string, body io.Reader) error {
	host, err := o.term.AnyHost(ctx)
	if err != nil {
		return err
	}
	capture := state.Capture{ID: ids.New(ids.Built), Team: team, DiskOnly: true}
	defer o.work.Expect(host, capture.ID)()
	reply, err := o.term.Fleet.Client(host).Post(ctx, hostrpc.UploadPath+capture.ID, body)
	if errors.Is(err, rpc.Invalid) {
		return err
	} else if err != nil {
		return term.HostError("store the upload", host, err)
	}
	_ = reply.Close()
	capture.CreatedAt = term.Now()
	return o.term.Log.Apply(state.AddUpload{Name: name, Capture: capture})
}

// expireCached is the duty that drops unused layers and uploads.
func (o *Owner) expireCached(view state.View, at time.Time) time.Time {
	for first := range view.Templates().CachedByExpiry() {
		if first.ExpiresAt.After(at) {
			return first.ExpiresAt
		}
		o.term.Jobs.Start("expire the build cache", func() error { return o.term.Log.Apply(state.ExpireCached{At: term.Now()}) })
		break
	}
	return time.Time{}
}
