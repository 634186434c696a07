// Package volumes owns persistent volumes. It keeps each on a host that can serve it, its home, and
// frees the deleted ones.
//
// A volume is recorded before its files are made, and forgotten after they are deleted. So a host
// never has to judge files that Raft does not know, and a restored backup destroys none.
package volumes

import (
	"context"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// Owner is safe for concurrent use.
type Owner struct {
	term *term.Term
	*shared
}

type shared struct {
	// locks has one for each volume. It is taken before mu.
	locks term.Locks

	mu sync.Mutex
	// arriving counts the volumes that each host is taking over.
	arriving map[string]int
	// faultySince has the homes that report a fault.
	faultySince map[string]time.Time
}

// New returns an owner that needs Bind.
func New() Owner {
	return Owner{shared: &shared{arriving: map[string]int{}, faultySince: map[string]time.Time{}}}
}

// Bind sets the term that this copy of the owner works in.
func (o *Owner) Bind(t *term.Term) { o.term = t }

// Duties returns what runs for as long as the term lasts.
func (o *Owner) Duties() []func() {
	return []func(){o.term.Duty(100*time.Millisecond, o.reconcileAll)}
}

// Create makes an empty volume on the host that serves the fewest.
func (o *Owner) Create(ctx context.Context, team, name string, sizeMiB int) (state.Volume, error) {
	v := state.Volume{
		ID: ids.New(ids.Volume), Team: team, Name: name, Phase: state.VolumeCreating,
		Token: ids.NewToken(), SizeMiB: sizeMiB, CreatedAt: term.Now(), OlderBackups: o.term.View().BackupIDs(),
	}
	err := o.term.View().Volumes().Check(v)
	if err == nil {
		v.Host, err = o.awaitHome(ctx)
	}
	if err != nil {
		return v, err
	}
	unlock, err := o.locks.Lock(ctx, o.term, v.ID)
	if err != nil {
		return v, err
	}
	defer unlock()
	if err := o.term.Log.Apply(state.PutVolume{Volume: v}); err != nil {
		return v, err
	}
	if err = o.put(&v); err == nil {
		v.Phase = state.VolumeReady
		err = o.term.Log.Apply(state.PutVolume{Volume: v})
	}
	if err != nil {
		o.term.NoteGarbage()
	}
	return v, err
}

// withVolume calls f with the team's volume, under its lock.
func (o *Owner) withVolume(ctx context.Context, team, ref string, f func(*state.Volume) error) (state.Volume, error) {
	v, err := o.term.View().Volumes().Find(team, ref)
	if err != nil {
		return v, err
	}
	unlock, err := o.locks.Lock(ctx, o.term, v.ID)
	if err != nil {
		return v, err
	}
	defer unlock()
	if v, err = o.term.View().Volumes().Find(team, v.ID); err == nil {
		err = f(&v)
	}
	return v, err
}

// Update renames a volume and sets its size. A size below what it holds deletes nothing, and stops its files from growing.
func (o *Owner) Update(ctx context.Context, team, ref, name string, sizeMiB int) (state.Volume, error) {
	return o.withVolume(ctx, team, ref, func(v *state.Volume) error {
		grows := sizeMiB > v.SizeMiB
		v.Name, v.SizeMiB = name, sizeMiB
		err := o.term.View().Volumes().Check(*v)
		if err == nil && grows {
			err = o.term.Log.Apply(state.PutVolume{Volume: *v}) // the team's quota must allow it before the home does
		}
		if err == nil {
			err = o.put(v)
		}
		if err != nil {
			return err
		}
		return o.term.Log.Apply(state.PutVolume{Volume: *v})
	})
}

// Delete deletes a volume, mounted or not, whether or not its host is up. Collection frees its files.
func (o *Owner) Delete(ctx context.Context, team, ref string) error {
	v, err := o.withVolume(ctx, team, ref, func(v *state.Volume) error {
		v.Phase, v.DeletedAt = state.VolumeDeleted, term.Now()
		return o.term.Log.Apply(state.PutVolume{Volume: *v})
	})
	if err == nil && o.term.Fleet.Status(v.Host).Up() {
		select {
		case <-o.reconcile(v.ID).Done:
		case <-time.After(term.StopTimeout):
		}
	}
	return err
}
