package capture

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"strings"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	condemnedVersion  = 1
	maxCondemnedBytes = 1 << 30
)

// condemnedRecord is kept in the store, so that any host can make the next sweep.
type condemnedRecord struct {
	Version int `json:"version"`
	// Collector is that of the cluster that wrote the record. A restored cluster starts anew.
	Collector string `json:"collector,omitempty"`
	// Since has, for each capture and layer, the Unix millisecond at which it was first found
	// unreferenced. The names are their objects' keys, up to the first dot.
	Since map[string]int64 `json:"since"`
}

// grace decides which garbage one sweep keeps for a later one.
type grace struct {
	period time.Duration
	now    time.Time
	// before is what the last sweep kept, and after what this one keeps. An object that is referenced again is left out of
	// after, so its grace period starts anew if it becomes garbage again.
	before, after map[string]int64
	// awaited holds the times of the sweeps whose garbage is kept, because a lost host may come back and need it.
	awaited map[int64]bool
}

// await keeps the garbage that was found by the first sweep after a host's loss. That may be this sweep.
func (g *grace) await(lostAt time.Time) {
	first := g.now.UnixMilli()
	for _, since := range g.before {
		if since >= lostAt.UnixMilli() {
			first = min(first, since)
		}
	}
	g.awaited[first] = true
}

// keeps reports whether an unreferenced object is still in its grace period.
func (g *grace) keeps(o store.Object) bool {
	if o.Partial() {
		return false
	}
	name, _, _ := strings.Cut(o.Key, ".")
	since, ok := g.before[name]
	if !ok {
		since = g.now.UnixMilli()
	}
	if !g.awaited[since] && (g.period <= 0 || g.now.Sub(time.UnixMilli(since)) >= g.period) {
		return false
	}
	g.after[name] = since
	return true
}

// due is when the first of the kept objects may be deleted. It is zero if none is kept.
func (g *grace) due() (first time.Time) {
	for _, since := range g.after {
		if at := time.UnixMilli(since).Add(g.period); !g.awaited[since] && (first.IsZero() || at.Before(first)) {
			first = at
		}
	}
	return first
}

// readCondemned returns when each object was first found unreferenced. An unusable record counts as empty, which only
// lengthens the grace periods.
func (mgr *Manager) readCondemned(ctx context.Context) (map[string]int64, error) {
	data, err := mgr.cfg.Store.Get(ctx, store.CondemnedKey, maxCondemnedBytes)
	if err != nil && !errors.Is(err, rpc.Damaged) {
		return nil, err
	}
	var r condemnedRecord
	if json.Unmarshal(data, &r) != nil || r.Version != condemnedVersion || r.Collector != mgr.cfg.Store.Status().Told.Collector {
		r.Since = nil
	}
	return r.Since, nil
}

// writeCondemned stores what this sweep kept. If that is nothing it deletes the record, which works in a full store.
func (mgr *Manager) writeCondemned(ctx context.Context, g *grace) error {
	if len(g.after) == 0 {
		return mgr.cfg.Store.Delete(ctx, []store.Object{{Key: store.CondemnedKey}})
	}
	if maps.Equal(g.before, g.after) {
		return nil
	}
	data, err := json.Marshal(condemnedRecord{condemnedVersion, mgr.cfg.Store.Status().Told.Collector, g.after})
	if err != nil {
		return err
	}
	if err := mgr.cfg.Store.CheckMayDelete(ctx); err != nil {
		return err
	}
	return mgr.cfg.Store.Put(ctx, store.CondemnedKey, data)
}
