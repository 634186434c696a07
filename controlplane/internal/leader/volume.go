package leader

import (
	"context"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
)

// A volume is recorded before its files are made, and forgotten after they are deleted. So a host
// never has to judge files that Raft does not know, and a restored backup destroys none.

// volumeMoveAfter is the silence after which another host at its site serves a volume. The
// volume's own lock, not this, keeps the two apart.
const volumeMoveAfter = 10 * hostrpc.ReportInterval

// CreateVolume makes an empty volume on the host that serves the fewest.
func (l *Leader) CreateVolume(ctx context.Context, team, name string, sizeMiB int) (state.Volume, error) {
	v := state.Volume{
		ID: ids.New(ids.Volume), Team: team, Name: name, Phase: state.VolumeCreating,
		Token: ids.NewToken(), SizeMiB: sizeMiB, CreatedAt: now(),
	}
	if err := l.store.View().CheckVolume(v); err != nil {
		return v, err
	}
	home, err := l.awaitHome(ctx)
	if err != nil {
		return v, err
	}
	v.Host, v.Site = home.ID, home.Site
	unlock, err := l.lock(ctx, v.ID)
	if err != nil {
		return v, err
	}
	defer unlock()
	if err := l.log.Apply(state.PutVolume{Volume: v}); err != nil {
		return v, err
	}
	if err := l.putTree(v); err != nil {
		return v, err
	}
	v.Phase = state.VolumeReady
	return v, l.log.Apply(state.PutVolume{Volume: v})
}

// awaitHome waits for hosts to report, as they have not when a term has just begun.
func (l *Leader) awaitHome(ctx context.Context) (fleet.Status, error) {
	for giveUp := time.After(volumeMoveAfter); ; {
		changed := l.fleet.Changed()
		if home, ok := l.chooseHome(""); ok {
			return home, nil
		}
		select {
		case <-changed:
		case <-giveUp:
			return fleet.Status{}, rpc.Errorf(rpc.Unavailable, "no host is ready to hold a volume")
		case <-ctx.Done():
			return fleet.Status{}, ctx.Err()
		case <-l.ctx.Done():
			return fleet.Status{}, errSteppedDown
		}
	}
}

// chooseHome returns the host with the fewest volumes, at the site or, if that is empty, anywhere.
func (l *Leader) chooseHome(site string) (home fleet.Status, ok bool) {
	view, fewest := l.store.View(), 0
	for _, h := range l.fleet.Ready() {
		if h.Site == "" || site != "" && h.Site != site || h.Cordoned {
			continue
		}
		n := 0
		for range view.VolumesOn(h.ID) {
			n++
		}
		if !ok || n < fewest {
			home, fewest, ok = h, n, true
		}
	}
	return home, ok
}

func (l *Leader) putTree(v state.Volume) error {
	req := hostrpc.PutTreeRequest{TreeRef: hostrpc.TreeRef{Tree: v.ID}, Create: v.Phase == state.VolumeCreating, MaxBytes: int64(v.SizeMiB) << 20}
	if _, err := call(l, v.Host, hostrpc.PutTree, req); err != nil {
		return hostError("set up the volume", v.Host, err)
	}
	return nil
}

// withVolume calls f with the team's volume, under its lock.
func (l *Leader) withVolume(ctx context.Context, team, ref string, f func(*state.Volume) error) (state.Volume, error) {
	v, err := l.store.View().Volume(team, ref)
	if err != nil {
		return v, err
	}
	unlock, err := l.lock(ctx, v.ID)
	if err != nil {
		return v, err
	}
	defer unlock()
	if v, err = l.store.View().Volume(team, v.ID); err == nil {
		err = f(&v)
	}
	return v, err
}

// UpdateVolume renames a volume and sets its size. Below what it holds, its files only cannot grow.
func (l *Leader) UpdateVolume(ctx context.Context, team, ref, name string, sizeMiB int) (state.Volume, error) {
	return l.withVolume(ctx, team, ref, func(v *state.Volume) error {
		v.Name, v.SizeMiB = name, sizeMiB
		err := l.store.View().CheckVolume(*v)
		if err == nil {
			err = l.putTree(*v)
		}
		if err != nil {
			return err
		}
		return l.log.Apply(state.PutVolume{Volume: *v})
	})
}

// DeleteVolume deletes a volume, mounted or not, whether or not its host is up.
func (l *Leader) DeleteVolume(ctx context.Context, team, ref string) error {
	v, err := l.withVolume(ctx, team, ref, func(v *state.Volume) error {
		v.Phase = state.VolumeDeleted
		return l.log.Apply(state.PutVolume{Volume: *v})
	})
	if err == nil && l.fleet.Status(v.Host).Up() {
		select {
		case <-l.tendVolume(v.ID).done:
		case <-time.After(stopTimeout):
		}
	}
	return err
}

// tendVolumes is the duty that frees deleted volumes, and moves those whose host cannot go on.
func (l *Leader) tendVolumes(view state.View, at time.Time) (next time.Time) {
	for v := range view.UnreadyVolumes() {
		if view.Removed(v.Host) || l.servesSite(v) {
			l.tendVolume(v.ID)
		} else if _, ok := l.chooseHome(v.Site); ok {
			l.tendVolume(v.ID)
		}
	}
	for first := range view.VolumeHomes() {
		// A host's silence changes nothing that would wake this duty.
		next = at.Add(volumeMoveAfter / 4)
		if !l.mustMove(view, first) {
			continue
		}
		if _, ok := l.chooseHome(first.Site); ok {
			for v := range view.VolumesOn(first.Host) {
				if v.Site == first.Site {
					l.tendVolume(v.ID)
				}
			}
		}
	}
	return next
}

func (l *Leader) servesSite(v state.Volume) bool {
	h := l.fleet.Status(v.Host)
	return h.Up() && h.Site == v.Site
}

// mustMove reports whether a volume should go to another host at its site, if there is one.
func (l *Leader) mustMove(view state.View, v state.Volume) bool {
	if isDraining(view, v.Host) {
		return true
	}
	h := l.fleet.Status(v.Host)
	return h.Silence > volumeMoveAfter || h.Up() && h.Site != v.Site
}

func (l *Leader) tendVolume(id string) *job {
	return l.jobs.start("tend volume "+id, func() error {
		unlock, err := l.lock(l.ctx, id)
		if err != nil {
			return err
		}
		defer unlock()
		view := l.store.View()
		switch v, ok := view.VolumeByID(id); {
		case !ok:
			return nil
		case v.Phase != state.VolumeReady:
			return l.freeVolume(view, v)
		case l.mustMove(view, v):
			return l.moveVolume(v)
		default:
			return nil
		}
	})
}

func (l *Leader) moveVolume(v state.Volume) error {
	home, ok := l.chooseHome(v.Site)
	if !ok {
		return nil
	}
	l.logger.Info("moving a volume to another host that has its files", "volume", v.ID, "from", v.Host, "to", home.ID)
	v.Host = home.ID
	if err := l.log.Apply(state.PutVolume{Volume: v}); err != nil {
		return err
	}
	return l.putTree(v) // makes the former home let go
}

// freeVolume deletes the files of a volume that was deleted, or whose creation failed.
func (l *Leader) freeVolume(view state.View, v state.Volume) error {
	host := v.Host
	if !l.servesSite(v) {
		home, ok := l.chooseHome(v.Site)
		if host = home.ID; !ok && !view.Removed(v.Host) {
			return nil // until the host is back or removed
		}
	}
	if host != "" {
		if _, err := call(l, host, hostrpc.DeleteTree, hostrpc.TreeRef{Tree: v.ID}); err != nil {
			return err
		}
	}
	return l.log.Apply(state.ForgetVolume{ID: v.ID})
}

// findMounts fills in the volumes that the mounts name.
func findMounts(view state.View, team string, mounts []state.Mount) ([]state.Mount, error) {
	mounts = slices.Clone(mounts)
	for i, m := range mounts {
		v, err := view.Volume(team, m.Name)
		if err != nil {
			// Not NotFound, which clients take to be about the template.
			return nil, rpc.Errorf(rpc.Invalid, "cannot mount %.100q: %v", m.Path, err)
		}
		mounts[i].Volume, mounts[i].Name = v.ID, v.Name
	}
	return mounts, nil
}

func mountsOf(sb state.Sandbox) (mounts []hostrpc.Mount) {
	for _, m := range sb.Mounts {
		mounts = append(mounts, hostrpc.Mount{Tree: m.Volume, Path: m.Path})
	}
	return mounts
}
