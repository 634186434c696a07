package capture

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

// sweep is the last step of a collection.
type sweep struct {
	pinned names // some host may be writing these
	kept   names // pinned, and all that roots and pinned captures refer to
	grace  grace

	// What is to be deleted, in this order:
	manifests, indexes, packs []store.Object
}

// Sweep deletes what BeginCollection listed and nothing has referred to for the grace period. All
// that nothing refers to leaves the cache. It deletes nothing if a root's manifest cannot be read.
func (mgr *Manager) Sweep(ctx context.Context, req hostrpc.SweepRequest) (hostrpc.SweepResult, error) {
	var result hostrpc.SweepResult
	s, err := mgr.plan(ctx, req)
	if err != nil {
		return result, fmt.Errorf("sweep, which deleted nothing: %w", err)
	}
	crashpoint.Reach("volumes-sweep-marked")
	result.Due = s.grace.due()
	for _, step := range []struct {
		name    string
		objects []store.Object
	}{{"manifests", s.manifests}, {"indexes", s.indexes}, {"packs", s.packs}} {
		if err := mgr.cfg.Store.Delete(ctx, step.objects); err != nil {
			if errors.Is(err, rpc.Conflict) { // another cluster has taken over, and may open these
				mgr.mu.Lock()
				mgr.condemned = nil
				mgr.mu.Unlock()
			}
			return result, fmt.Errorf("sweep: %w", err)
		}
		for _, o := range step.objects {
			result.Objects++
			result.Bytes += o.Bytes
		}
		crashpoint.Reach("volumes-sweep-" + step.name)
	}
	// This comes last, when a store that was full has room.
	if err := mgr.writeCondemned(ctx, &s.grace); err != nil {
		return result, fmt.Errorf("record what is condemned: %w", err)
	}
	return result, nil
}

func (mgr *Manager) plan(ctx context.Context, req hostrpc.SweepRequest) (*sweep, error) {
	s := &sweep{pinned: newNames(), kept: newNames(), grace: grace{period: req.Grace, now: req.Now, after: map[string]int64{}, awaited: map[int64]bool{}}}
	for _, id := range append(req.Pins.Captures, req.Roots...) {
		if err := CheckID(id); err != nil {
			return nil, err
		}
	}
	for _, id := range req.Pins.Captures {
		s.pinned.captures[id] = true
	}
	for _, text := range req.Pins.Layers {
		var id layer.ID
		if err := id.UnmarshalText([]byte(text)); err != nil {
			return nil, rpc.Errorf(rpc.Invalid, "%v", err)
		}
		s.pinned.layers[id] = true
	}
	mgr.mu.Lock()
	c, err := mgr.current(req.ID)
	if err == nil && !c.listed {
		err = rpc.Errorf(rpc.Conflict, "this host is not the sweeper of collection %.80q", req.ID)
	}
	mgr.mu.Unlock()
	if err != nil {
		return nil, err
	}
	if req.Grace > 0 || len(req.HostsLostAt) > 0 {
		if s.grace.before, err = mgr.readCondemned(ctx); err != nil {
			return nil, err
		}
	}
	for _, at := range req.HostsLostAt {
		s.grace.await(at)
	}
	if err := mgr.mark(ctx, s.kept, req.Roots, true); err != nil {
		return nil, err
	}
	listed := map[string]bool{}
	for _, o := range c.listing {
		if id, ok := strings.CutPrefix(o.Key, folder); ok {
			listed[id] = true
		}
	}
	// Repeat until no new pins have appeared: this host's own count up to the instant at which garbage is chosen.
	for {
		cached := mgr.cfg.Cache.Keys()
		unread, err := mgr.condemn(s, c, listed)
		if err != nil {
			return nil, err
		}
		if len(unread) == 0 {
			for _, key := range cached {
				if !s.kept.layers[layer.ID(key)] {
					mgr.cfg.Cache.Drop(key)
				}
			}
			return s, nil
		}
		if err := mgr.mark(ctx, s.kept, unread, false); err != nil {
			return nil, err
		}
	}
}

// mark adds captures and their layers to kept. Unless they are required, damaged ones keep nothing.
func (mgr *Manager) mark(ctx context.Context, kept names, ids []string, required bool) error {
	var mu sync.Mutex
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(parallelReads)
	for _, id := range ids {
		g.Go(func() error {
			m, err := mgr.fetchManifest(ctx, id)
			if err != nil && (required || !errors.Is(err, rpc.Damaged)) {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			if kept.captures[id] = true; m != nil {
				kept.addLayers(m.chains()...)
			}
			return nil
		})
	}
	return g.Wait()
}

// condemn ends the collection and decides what is deleted, unless there are pinned captures in the
// listing that are not marked yet. It returns those.
func (mgr *Manager) condemn(s *sweep, c *collection, listed map[string]bool) (unread []string, err error) {
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	if mgr.collection != c {
		return nil, rpc.Errorf(rpc.NotFound, "collection %.80q has been replaced", c.id)
	}
	s.pinned.add(c.names)
	for id := range s.pinned.captures {
		if listed[id] && !s.kept.captures[id] {
			unread = append(unread, id)
		}
	}
	if len(unread) > 0 {
		return unread, nil
	}
	s.kept.add(s.pinned)
	mgr.collection, mgr.condemned = nil, map[string]bool{}
	for _, o := range c.listing {
		if id := s.classify(o); id != "" {
			mgr.condemned[id] = true
		}
	}
	for id := range mgr.loaded {
		if !s.kept.captures[id] {
			mgr.unload(id)
		}
	}
	return nil, nil
}

// classify adds an object to the lists for deletion if it is garbage past its grace period. If that was a manifest, it
// returns the capture. Objects with names that Warren does not make are left alone.
func (s *sweep) classify(o store.Object) (capture string) {
	keep := s.kept
	if o.Partial() {
		keep = s.pinned // or else its writer has died
	}
	if name, ok := strings.CutPrefix(o.Key, folder); ok {
		id, _, dotted := strings.Cut(name, ".")
		if CheckID(id) == nil && dotted == o.Partial() && !keep.captures[id] && !s.grace.keeps(o) {
			if s.manifests = append(s.manifests, o); !o.Partial() {
				return id
			}
		}
	} else if name, ok := strings.CutPrefix(o.Key, layer.Folder); ok {
		var id layer.ID
		switch text, _, _ := strings.Cut(name, "."); {
		case id.UnmarshalText([]byte(text)) != nil || keep.layers[id] || s.grace.keeps(o):
		case strings.HasSuffix(name, layer.IndexSuffix):
			s.indexes = append(s.indexes, o)
		default:
			s.packs = append(s.packs, o)
		}
	} else if o.Partial() && store.IsRecord(o.Key) {
		s.packs = append(s.packs, o)
	}
	return ""
}
