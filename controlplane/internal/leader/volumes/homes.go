package volumes

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// volumeMoveAfter is how long a home can be silent, or have a fault, before another host takes over
// its volumes. Safety does not rest on this time: a claim in the store lets only one host write.
const volumeMoveAfter = 10 * hostrpc.ReportInterval

// awaitHome chooses the home of a new volume. It waits for hosts to report, as they have not when a term has just begun.
func (o *Owner) awaitHome(ctx context.Context) (string, error) {
	for giveUp := time.After(volumeMoveAfter); ; {
		changed := o.term.Fleet.Changed()
		if home := o.choose("", 0); home != "" {
			return home, nil
		}
		select {
		case <-changed:
		case <-giveUp:
			return "", rpc.Errorf(rpc.Unavailable, "no host that runs this release is ready to serve a volume")
		case <-ctx.Done():
			return "", ctx.Err()
		case <-o.term.Ctx.Done():
			return "", term.ErrSteppedDown
		}
	}
}

// choose returns the host with the fewest volumes, at the site or, if that is empty, anywhere. It
// adds to that host's arriving volumes.
func (o *Owner) choose(site string, arriving int) (home string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	view, fewest := o.term.View(), 0
	for _, host := range o.term.Fleet.Ready() {
		if host.Volumes == nil || site != "" && host.Site != site || host.Cordoned {
			continue
		}
		n := o.arriving[host.ID]
		for range view.Volumes().On(host.ID) {
			n++
		}
		if home == "" || n < fewest {
			home, fewest = host.ID, n
		}
	}
	if home != "" {
		o.arriving[home] += arriving
	}
	return home
}

// put makes v.Host the volume's home, and clears v.Site if the store has all of the volume.
func (o *Owner) put(v *state.Volume) error {
	reply, err := term.Call(o.term, v.Host, hostrpc.PutVolume, hostrpc.PutVolumeRequest{
		VolumeRef: hostrpc.VolumeRef{Volume: v.ID}, Create: v.Phase == state.VolumeCreating, MaxBytes: int64(v.SizeMiB) << 20, Epoch: o.term.NewEpoch(),
	})
	if err != nil {
		return term.HostError("set up the volume", v.Host, err)
	} else if reply.Stored {
		v.Site = ""
	}
	return nil
}

// reconcileAll is the duty that starts a job for each volume that needs one.
func (o *Owner) reconcileAll(view state.View, at time.Time) (next time.Time) {
	for v := range view.Volumes().Unready() {
		if o.mustRelease(v) {
			o.reconcile(v.ID)
		}
	}
	for first := range view.Volumes().Homes() {
		// Neither a host's silence nor its list of unserved volumes wakes this duty.
		next = at.Add(hostrpc.ReportInterval)
		host := o.term.Fleet.Status(first.Host)
		for _, id := range unserved(host) {
			if v, _ := view.Volumes().Get(id); v.Host == host.ID && v.Phase == state.VolumeReady {
				o.reconcile(id)
			}
		}
		if _, moves := o.destination(view, first); moves || mustUpload(first, host) {
			for v := range view.Volumes().On(first.Host) {
				if v.Site == first.Site {
					o.reconcile(v.ID)
				}
			}
		}
	}
	return next
}

func unserved(host fleet.Status) []string {
	if !host.Ready() || host.Volumes == nil {
		return nil
	}
	return host.Volumes.Unserved
}

func mustUpload(v state.Volume, host fleet.Status) bool {
	return v.Site != "" && host.Ready() && host.Volumes != nil && host.Site == v.Site
}

func (o *Owner) mustRelease(v state.Volume) bool {
	host := o.term.Fleet.Status(v.Host)
	return v.Phase == state.VolumeDeleted && !v.Released && host.Ready() && host.Volumes != nil
}

// failed reports whether the host has been unable to serve for volumeMoveAfter.
func (o *Owner) failed(host fleet.Status) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if host.Fault == "" {
		delete(o.faultySince, host.ID)
	} else if since, ok := o.faultySince[host.ID]; !ok {
		o.faultySince[host.ID] = time.Now()
	} else if time.Since(since) > volumeMoveAfter {
		return true
	}
	return host.Silence > volumeMoveAfter
}

// destination reports whether a volume should move and can, and the site that it must stay at, if any.
func (o *Owner) destination(view state.View, v state.Volume) (site string, moves bool) {
	host := o.term.Fleet.Status(v.Host)
	gone := o.failed(host) || v.Site != "" && host.Up() && host.Site != v.Site
	if !gone && !view.Hosts().Draining(v.Host) {
		return "", false
	} else if o.choose(v.Site, 0) != "" {
		return v.Site, true
	}
	// The upload may have finished without being recorded. If not, the other host refuses.
	return "", gone && o.choose("", 0) != ""
}

// reconcile starts the job that releases, moves or uploads the volume, as it needs.
func (o *Owner) reconcile(id string) *term.Job {
	return o.term.Jobs.Start("reconcile volume "+id, func() error {
		unlock, err := o.locks.Lock(o.term.Ctx, o.term, id)
		if err != nil {
			return err
		}
		defer unlock()
		view := o.term.View()
		v, _ := view.Volumes().Get(id)
		if o.mustRelease(v) {
			return o.release(v)
		} else if v.Phase != state.VolumeReady {
			return nil
		}
		var moveErr error
		if site, moves := o.destination(view, v); moves {
			if moveErr = o.move(v, site); moveErr == nil {
				return nil
			}
		}
		if host := o.term.Fleet.Status(v.Host); mustUpload(v, host) || slices.Contains(unserved(host), id) {
			return errors.Join(moveErr, o.assign(v))
		}
		return moveErr
	})
}

// assign has the volume's host serve it, and records the end of its upload.
func (o *Owner) assign(v state.Volume) error {
	site := v.Site
	switch err := o.put(&v); {
	case err != nil:
		return err
	case v.Site != site:
		o.term.Logger.Info("a volume is now in the store", "volume", v.ID)
		return o.term.Log.Apply(state.PutVolume{Volume: v})
	case site != "":
		return rpc.Errorf(rpc.Busy, "host %s is still uploading volume %s", v.Host, v.ID)
	}
	return nil
}

// move records the new home only once that has the volume. If the leader dies in between, the recorded
// host reports the volume as unserved, and gets it back.
func (o *Owner) move(v state.Volume, site string) error {
	from := o.term.Fleet.Status(v.Host)
	if v.Host = o.choose(site, 1); v.Host == "" {
		return rpc.Errorf(rpc.Busy, "no host can take over volume %s", v.ID)
	}
	defer func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.arriving[v.Host]--
	}()
	if from.Ready() && from.Volumes != nil {
		if _, err := term.Call(o.term, from.ID, hostrpc.ReleaseVolume, hostrpc.VolumeRef{Volume: v.ID}); err != nil {
			return term.HostError("hand over the volume", from.ID, err)
		}
	}
	if err := o.put(&v); err != nil {
		return err
	}
	o.term.Logger.Info("a volume has a new home", "volume", v.ID, "from", from.ID, "to", v.Host)
	return o.term.Log.Apply(state.PutVolume{Volume: v})
}

// release ends the use of a deleted volume by the guests on its home, whose calls pass no node.
func (o *Owner) release(v state.Volume) error {
	if _, err := term.Call(o.term, v.Host, hostrpc.ReleaseVolume, hostrpc.VolumeRef{Volume: v.ID}); err != nil {
		return err
	}
	v.Released = true
	defer o.term.NoteGarbage()
	return o.term.Log.Apply(state.PutVolume{Volume: v})
}
