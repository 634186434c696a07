package storage

import (
	"iter"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/collection"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// cluster implements collection.Cluster, for the pass that holds the owner's slot.
type cluster struct{ *Owner }

func (c cluster) Client(host string) rpc.Client { return c.term.Fleet.Client(host) }

func (cluster) Now() time.Time { return term.Now() }

func (c cluster) Reachable() (hosts []string) {
	for h := range c.term.View().Hosts().All() {
		if c.term.Fleet.Status(h.ID).Up() {
			hosts = append(hosts, h.ID)
		}
	}
	return hosts
}

func (c cluster) Roots() iter.Seq[string] {
	view := c.term.Store.BeginWatch(&c.watch)
	backups := slices.Collect(view.Backups())
	c.backups = backupIDs(backups)
	return func(yield func(string) bool) {
		for capture := range view.Captures() {
			if capture.Durable() && !yield(capture.ID) {
				return
			}
		}
		for i, b := range backups {
			for _, id := range b.Captures {
				if !view.HasDurable(id) && !keeps(backups[:i], id) && !yield(id) {
					return
				}
			}
		}
	}
}

func (c cluster) Read(begun map[string]bool) (r collection.Reading, _ error) {
	// Work that ends just after the instant of the view is not in the view, and no longer counts as work.
	wasBusy := map[string]bool{}
	for h := range c.term.View().Hosts().All() {
		wasBusy[h.ID] = !begun[h.ID] && c.work.Busy(h.ID)
	}
	if err := c.term.Log.Barrier(); err != nil {
		return r, err
	}
	view, changed, complete := c.term.Store.TakeWatched(&c.watch)
	backups := slices.Collect(view.Backups())
	ids := backupIDs(backups)
	// A backup that is deleted may release any number of captures.
	if !complete || slices.ContainsFunc(c.backups, func(id string) bool { return !slices.Contains(ids, id) }) {
		return r, collection.ErrRootsUnknown
	}
	c.backups = ids
	for _, id := range changed {
		if view.HasDurable(id) || keeps(backups, id) {
			r.Roots = append(r.Roots, id)
		} else {
			r.Released = append(r.Released, id)
		}
	}
	r.Lost = map[string]time.Time{}
	for s := range view.Hosts().AllStranded() {
		r.Lost[s.Host] = term.Latest(r.Lost[s.Host], s.LostAt)
	}
	for h := range view.Hosts().All() {
		switch _, lost := r.Lost[h.ID]; {
		case begun[h.ID]:
		case view.Hosts().InUse(h.ID), wasBusy[h.ID], c.work.Busy(h.ID), lost && c.term.Fleet.Status(h.ID).Up():
			r.Absent = append(r.Absent, h.ID)
		default:
			r.Idle = append(r.Idle, h.ID)
		}
	}
	return r, nil
}

func backupIDs(backups []state.Backup) (ids []string) {
	for _, b := range backups {
		ids = append(ids, b.ID)
	}
	return ids
}

// keeps reports whether one of the backups has the capture.
func keeps(backups []state.Backup, capture string) bool {
	return slices.ContainsFunc(backups, func(b state.Backup) bool {
		_, found := slices.BinarySearch(b.Captures, capture)
		return found
	})
}
