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
	// before is what the last sweep kept, and after what this one keeps. What is referenced again is
	// not in after, so its period starts anew if it is ever condemned again.
	before, after map[string]int64
	// awaited holds the times of the sweeps whose finds a lost host may yet need.
	awaited map[int64]bool
}

// await keeps what the first sweep after a host's loss has found, which may be this one.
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

// readCondemned returns nothing for a record that it cannot use, which only lengthens the periods.
func (k *Keeper) readCondemned(ctx context.Context) (map[string]int64, error) {
	data, err := k.cfg.Store.Get(ctx, store.CondemnedKey, maxCondemnedBytes)
	if err != nil && !errors.Is(err, rpc.Damaged) {
		return nil, err
	}
	var r condemnedRecord
	if json.Unmarshal(data, &r) != nil || r.Version != condemnedVersion || r.Collector != k.cfg.Store.Status().Told.Collector {
		r.Since = nil
	}
	return r.Since, nil
}

// writeCondemned needs no room in the store if nothing is kept.
func (k *Keeper) writeCondemned(ctx context.Context, g *grace) error {
	if len(g.after) == 0 {
		return k.cfg.Store.Delete(ctx, []store.Object{{Key: store.CondemnedKey}})
	}
	if maps.Equal(g.before, g.after) {
		return nil
	}
	data, err := json.Marshal(condemnedRecord{condemnedVersion, k.cfg.Store.Status().Told.Collector, g.after})
	if err != nil {
		return err
	}
	if err := k.cfg.Store.CheckMayDelete(ctx); err != nil {
		return err
	}
	return k.cfg.Store.Put(ctx, store.CondemnedKey, data)
}
