package volumes

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Sweep is the volumes' part of a collection. It frees those that were deleted a grace period ago and
// are in no backup, and has each home delete what its volumes have left behind.
func (o *Owner) Sweep(grace time.Duration) (total hostrpc.SweepResult, failures error) {
	var mu sync.Mutex
	frozen := &frozenHosts{}
	add := func(result hostrpc.SweepResult, err error) {
		mu.Lock()
		defer mu.Unlock()
		total, failures = total.Plus(result), errors.Join(failures, err)
	}
	view := o.term.View()
	for v := range view.Volumes().Unready() {
		if due := v.DeletedAt.Add(grace); view.Volumes().BackedUp(v) {
			continue
		} else if grace > 0 && due.After(time.Now()) {
			add(hostrpc.SweepResult{Due: due}, nil)
		} else {
			add(o.free(v.ID, frozen))
		}
	}
	var hosts []string
	for first := range view.Volumes().Homes() {
		if host := o.term.Fleet.Status(first.Host); host.Ready() && host.Volumes != nil {
			hosts = append(hosts, host.ID)
		}
	}
	add(hostrpc.SweepResult{}, term.EachHost(slices.Compact(hosts), "sweep the volumes", func(host string) error {
		result, err := callInSweep(o.term, frozen, host, hostrpc.SweepVolumes, hostrpc.SweepVolumesRequest{Grace: grace})
		add(result, nil)
		return err
	}))
	if grace > 0 && failures != nil { // one volume's trouble must not hold up the regular passes
		o.term.Logger.Warn("cannot collect the garbage of volumes", "error", failures)
		return total, nil
	}
	return total, failures
}

// free deletes the files of a volume that was deleted, or whose creation failed.
func (o *Owner) free(id string, frozen *frozenHosts) (result hostrpc.SweepResult, _ error) {
	unlock, err := o.locks.Lock(o.term.Ctx, o.term, id)
	if err != nil {
		return result, err
	}
	defer unlock()
	view := o.term.View()
	v, ok := view.Volumes().Get(id)
	if !ok || v.Phase == state.VolumeReady || view.Volumes().BackedUp(v) {
		return result, nil
	}
	host := v.Host
	if home := o.term.Fleet.Status(host); !home.Ready() || v.Site != "" && home.Site != v.Site {
		if host = o.choose(v.Site, 0); host == "" && view.Members().Removed(v.Host) {
			host = o.choose("", 0)
		}
	}
	if host == "" {
		return result, nil // until a host can
	}
	if result, err = callInSweep(o.term, frozen, host, hostrpc.DeleteVolume, hostrpc.VolumeRef{Volume: id}); err != nil {
		return result, term.HostError("delete a volume's files", host, err)
	}
	return result, o.term.Log.Apply(state.ForgetVolume{ID: id})
}
