package leader

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// sweep is the volumes' part of a collection. It frees those that were deleted a grace period ago and
// are in no backup, and has each home delete what its volumes have left behind.
func (h *homes) sweep(grace time.Duration) (total hostrpc.SweepResult, failures error) {
	var mu sync.Mutex
	add := func(result hostrpc.SweepResult, err error) {
		mu.Lock()
		defer mu.Unlock()
		total, failures = sumOfSweeps(total, result), errors.Join(failures, err)
	}
	view := h.l.store.View()
	for v := range view.UnreadyVolumes() {
		if due := v.DeletedAt.Add(grace); view.BackedUp(v) {
			continue
		} else if grace > 0 && due.After(time.Now()) {
			add(hostrpc.SweepResult{Due: due}, nil)
		} else {
			add(h.free(v.ID))
		}
	}
	var hosts []string
	for first := range view.VolumeHomes() {
		if host := h.l.fleet.Status(first.Host); host.Ready() && host.Volumes != nil {
			hosts = append(hosts, host.ID)
		}
	}
	add(hostrpc.SweepResult{}, eachHost(slices.Compact(hosts), "sweep the volumes", func(host string) error {
		result, err := call(h.l, host, hostrpc.SweepVolumes, hostrpc.SweepVolumesRequest{Grace: grace})
		add(result, nil)
		return err
	}))
	if grace > 0 && failures != nil { // one volume's trouble must not hold up the regular passes
		h.l.logger.Warn("cannot collect the garbage of volumes", "error", failures)
		return total, nil
	}
	return total, failures
}

func sumOfSweeps(a, b hostrpc.SweepResult) hostrpc.SweepResult {
	return hostrpc.SweepResult{Objects: a.Objects + b.Objects, Bytes: a.Bytes + b.Bytes, Due: soonest(a.Due, b.Due)}
}

// free deletes the files of a volume that was deleted, or whose creation failed.
func (h *homes) free(id string) (result hostrpc.SweepResult, _ error) {
	unlock, err := h.l.lock(h.l.ctx, id)
	if err != nil {
		return result, err
	}
	defer unlock()
	view := h.l.store.View()
	v, ok := view.VolumeByID(id)
	if !ok || v.Phase == state.VolumeReady || view.BackedUp(v) {
		return result, nil
	}
	host := v.Host
	if home := h.l.fleet.Status(host); !home.Ready() || v.Site != "" && home.Site != v.Site {
		if host = h.choose(v.Site, 0); host == "" && view.Removed(v.Host) {
			host = h.choose("", 0)
		}
	}
	if host == "" {
		return result, nil // until a host can
	}
	if result, err = call(h.l, host, hostrpc.DeleteVolume, hostrpc.VolumeRef{Volume: id}); err != nil {
		return result, hostError("delete a volume's files", host, err)
	}
	return result, h.l.log.Apply(state.ForgetVolume{ID: id})
}
