package leader

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// volumeMoveAfter is how long a home can be silent, or have a fault, before another host takes over
// its volumes. The volume's claim in the store, not this, keeps the two apart.
const volumeMoveAfter = 10 * hostrpc.ReportInterval

// homes keeps each persistent volume on a host that can serve it, and frees the deleted ones.
type homes struct {
	l *Leader

	mu sync.Mutex
	// arriving counts the volumes that each host is taking over.
	arriving map[string]int
	// faultySince has the homes that report a fault.
	faultySince map[string]time.Time
}

func newHomes(l *Leader) *homes {
	return &homes{l: l, arriving: map[string]int{}, faultySince: map[string]time.Time{}}
}

// await chooses the home of a new volume. It waits for hosts to report, as they have not when a term has just begun.
func (h *homes) await(ctx context.Context) (string, error) {
	for giveUp := time.After(volumeMoveAfter); ; {
		changed := h.l.fleet.Changed()
		if home := h.choose("", 0); home != "" {
			return home, nil
		}
		select {
		case <-changed:
		case <-giveUp:
			return "", rpc.Errorf(rpc.Unavailable, "no host that runs this release is ready to serve a volume")
		case <-ctx.Done():
			return "", ctx.Err()
		case <-h.l.ctx.Done():
			return "", errSteppedDown
		}
	}
}

// choose returns the host with the fewest volumes, at the site or, if that is empty, anywhere. It
// adds to that host's arriving volumes.
func (h *homes) choose(site string, arriving int) (home string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	view, fewest := h.l.store.View(), 0
	for _, host := range h.l.fleet.Ready() {
		if host.Volumes == nil || site != "" && host.Site != site || host.Cordoned {
			continue
		}
		n := h.arriving[host.ID]
		for range view.VolumesOn(host.ID) {
			n++
		}
		if home == "" || n < fewest {
			home, fewest = host.ID, n
		}
	}
	if home != "" {
		h.arriving[home] += arriving
	}
	return home
}

// put makes v.Host the volume's home, and clears v.Site if the store has all of the volume.
func (h *homes) put(v *state.Volume) error {
	reply, err := call(h.l, v.Host, hostrpc.PutVolume, hostrpc.PutVolumeRequest{
		VolumeRef: hostrpc.VolumeRef{Volume: v.ID}, Create: v.Phase == state.VolumeCreating, MaxBytes: int64(v.SizeMiB) << 20, Epoch: h.l.newEpoch(),
	})
	if err != nil {
		return hostError("set up the volume", v.Host, err)
	} else if reply.Stored {
		v.Site = ""
	}
	return nil
}

// tendAll is the duty that starts a job for each volume that needs one.
func (h *homes) tendAll(view state.View, at time.Time) (next time.Time) {
	for v := range view.UnreadyVolumes() {
		if h.mustRelease(v) {
			h.tend(v.ID)
		}
	}
	for first := range view.VolumeHomes() {
		// Neither a host's silence nor its list of unserved volumes wakes this duty.
		next = at.Add(hostrpc.ReportInterval)
		host := h.l.fleet.Status(first.Host)
		for _, id := range unserved(host) {
			if v, _ := view.VolumeByID(id); v.Host == host.ID && v.Phase == state.VolumeReady {
				h.tend(id)
			}
		}
		if _, moves := h.destination(view, first); moves || mustUpload(first, host) {
			for v := range view.VolumesOn(first.Host) {
				if v.Site == first.Site {
					h.tend(v.ID)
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

func (h *homes) mustRelease(v state.Volume) bool {
	host := h.l.fleet.Status(v.Host)
	return v.Phase == state.VolumeDeleted && !v.Released && host.Ready() && host.Volumes != nil
}

// failed reports whether the host has been unable to serve for volumeMoveAfter.
func (h *homes) failed(host fleet.Status) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if host.Fault == "" {
		delete(h.faultySince, host.ID)
	} else if since, ok := h.faultySince[host.ID]; !ok {
		h.faultySince[host.ID] = time.Now()
	} else if time.Since(since) > volumeMoveAfter {
		return true
	}
	return host.Silence > volumeMoveAfter
}

// destination reports whether a volume should move and can, and the site that it must stay at, if any.
func (h *homes) destination(view state.View, v state.Volume) (site string, moves bool) {
	host := h.l.fleet.Status(v.Host)
	gone := h.failed(host) || v.Site != "" && host.Up() && host.Site != v.Site
	if !gone && !isDraining(view, v.Host) {
		return "", false
	} else if h.choose(v.Site, 0) != "" {
		return v.Site, true
	}
	// The upload may have finished without being recorded. If not, the other host refuses.
	return "", gone && h.choose("", 0) != ""
}

func (h *homes) tend(id string) *job {
	l := h.l
	return l.jobs.start("tend volume "+id, func() error {
		unlock, err := l.lock(l.ctx, id)
		if err != nil {
			return err
		}
		defer unlock()
		view := l.store.View()
		v, _ := view.VolumeByID(id)
		if h.mustRelease(v) {
			return h.release(v)
		} else if v.Phase != state.VolumeReady {
			return nil
		}
		var moveErr error
		if site, moves := h.destination(view, v); moves {
			if moveErr = h.move(v, site); moveErr == nil {
				return nil
			}
		}
		if host := l.fleet.Status(v.Host); mustUpload(v, host) || slices.Contains(unserved(host), id) {
			return errors.Join(moveErr, h.assign(v))
		}
		return moveErr
	})
}

// assign has the volume's host serve it, and records the end of its upload.
func (h *homes) assign(v state.Volume) error {
	site := v.Site
	switch err := h.put(&v); {
	case err != nil:
		return err
	case v.Site != site:
		h.l.logger.Info("a volume is now in the store", "volume", v.ID)
		return h.l.log.Apply(state.PutVolume{Volume: v})
	case site != "":
		return rpc.Errorf(rpc.Busy, "host %s is still uploading volume %s", v.Host, v.ID)
	}
	return nil
}

// move records the new home only once that has the volume. If the leader dies in between, the recorded
// host reports the volume as unserved, and gets it back.
func (h *homes) move(v state.Volume, site string) error {
	from := h.l.fleet.Status(v.Host)
	if v.Host = h.choose(site, 1); v.Host == "" {
		return rpc.Errorf(rpc.Busy, "no host can take over volume %s", v.ID)
	}
	defer func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.arriving[v.Host]--
	}()
	if from.Ready() && from.Volumes != nil {
		if _, err := call(h.l, from.ID, hostrpc.ReleaseVolume, hostrpc.VolumeRef{Volume: v.ID}); err != nil {
			return hostError("hand over the volume", from.ID, err)
		}
	}
	if err := h.put(&v); err != nil {
		return err
	}
	h.l.logger.Info("a volume has a new home", "volume", v.ID, "from", from.ID, "to", v.Host)
	return h.l.log.Apply(state.PutVolume{Volume: v})
}

// release ends the use of a deleted volume by the guests on its home, whose calls pass no node.
func (h *homes) release(v state.Volume) error {
	if _, err := call(h.l, v.Host, hostrpc.ReleaseVolume, hostrpc.VolumeRef{Volume: v.ID}); err != nil {
		return err
	}
	v.Released = true
	defer h.l.noteGarbage()
	return h.l.log.Apply(state.PutVolume{Volume: v})
}
