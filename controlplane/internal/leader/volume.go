package leader

import (
	"context"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// A volume is recorded before its files are made, and forgotten after they are deleted. So a host
// never has to judge files that Raft does not know, and a restored backup destroys none.

// CreateVolume makes an empty volume on the host that serves the fewest.
func (l *Leader) CreateVolume(ctx context.Context, team, name string, sizeMiB int) (state.Volume, error) {
	v := state.Volume{
		ID: ids.New(ids.Volume), Team: team, Name: name, Phase: state.VolumeCreating,
		Token: ids.NewToken(), SizeMiB: sizeMiB, CreatedAt: now(), OlderBackups: l.store.View().BackupIDs(),
	}
	err := l.store.View().CheckVolume(v)
	if err == nil {
		v.Host, err = l.homes.await(ctx)
	}
	if err != nil {
		return v, err
	}
	unlock, err := l.lock(ctx, v.ID)
	if err != nil {
		return v, err
	}
	defer unlock()
	if err := l.log.Apply(state.PutVolume{Volume: v}); err != nil {
		return v, err
	}
	if err = l.homes.put(&v); err == nil {
		v.Phase = state.VolumeReady
		err = l.log.Apply(state.PutVolume{Volume: v})
	}
	if err != nil {
		l.noteGarbage()
	}
	return v, err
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
		grows := sizeMiB > v.SizeMiB
		v.Name, v.SizeMiB = name, sizeMiB
		err := l.store.View().CheckVolume(*v)
		if err == nil && grows {
			err = l.log.Apply(state.PutVolume{Volume: *v}) // the team's quota must allow it before the home does
		}
		if err == nil {
			err = l.homes.put(v)
		}
		if err != nil {
			return err
		}
		return l.log.Apply(state.PutVolume{Volume: *v})
	})
}

// DeleteVolume deletes a volume, mounted or not, whether or not its host is up. Collection frees its files.
func (l *Leader) DeleteVolume(ctx context.Context, team, ref string) error {
	v, err := l.withVolume(ctx, team, ref, func(v *state.Volume) error {
		v.Phase, v.DeletedAt = state.VolumeDeleted, now()
		return l.log.Apply(state.PutVolume{Volume: *v})
	})
	if err == nil && l.fleet.Status(v.Host).Up() {
		select {
		case <-l.homes.tend(v.ID).done:
		case <-time.After(stopTimeout):
		}
	}
	return err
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
		mounts = append(mounts, hostrpc.Mount{Volume: m.Volume, Path: m.Path})
	}
	return mounts
}
