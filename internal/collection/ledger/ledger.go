// Package ledger is the sweeper's part of garbage collection. It knows the layers of each capture in the store, counts
// the roots that use each layer, and deletes what nothing needs. A sweep's cost follows what has changed since the last.
//
// What a ledger knows of a capture is a copy of part of its manifest, which never changes. So a ledger that is out of date
// or lost costs requests, and never data. docs/internals/storage.md has the whole argument.
package ledger

import (
	"context"
	"errors"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const parallelReads = 64

// capture is what the ledger knows of a manifest.
type capture struct {
	// record is the capture's ID and then its layers' IDs. There are millions, so the map's key shares these bytes.
	record   string
	idLength uint8
	root     bool
	bytes    uint32
}

func (c capture) id() string     { return c.record[:c.idLength] }
func (c capture) layers() string { return c.record[c.idLength:] }

func (c capture) eachLayer() iter.Seq[LayerID] {
	return func(yield func(LayerID) bool) {
		var id LayerID
		for rest := c.layers(); len(rest) >= len(id); rest = rest[len(id):] {
			if copy(id[:], rest); !yield(id) {
				return
			}
		}
	}
}

// candidate is a capture, a layer or an unfinished write that no root is known to need. It is named by its key, which for a
// layer ends before the first dot. The exported fields are stored.
type candidate struct {
	// Since is the Unix millisecond of the first of the sweeps that have all found it unused, or 0.
	Since int64 `json:"since,omitempty"`
	// Cleared says that no host can have it, so that nothing can ever use it again.
	Cleared bool `json:"cleared,omitempty"`
	// Awaits names the hosts that are lost and may have it.
	Awaits []string `json:"awaits,omitempty"`
	// Packs and Listed are what a host and an audit have said of its objects.
	Packs  int      `json:"packs,omitempty"`
	Listed []Object `json:"listed,omitempty"`

	// unusedFrom is the step of the first of this session's sweeps that have all found it unused, or 0.
	unusedFrom uint64
	// unclaimed says that an audit or a manifest has shown it since the last sweep, and no host has reported writing it.
	unclaimed bool
	stored    bool
}

// ledger is the state of one session.
type ledger struct {
	store Store
	// step is that of the call under way, or of the last.
	step uint64

	captures   map[string]capture
	users      map[LayerID]uint32 // how often roots name each layer
	candidates map[string]*candidate
	losses     map[string]time.Time // as in the last sweep's Lost
	auditedAt  time.Time
	// swept says that this session has had a sweep.
	swept bool
	// answered is the Answered of the last sweep that has judged the candidates.
	answered uint64

	// unread holds the captures whose manifests are yet to be read, and says whether each is a root.
	unread map[string]bool
	// unreadable holds the roots whose manifests are missing or damaged, with the cause. The last was found in step
	// unreadableAt. newer holds the layers whose uploads began after that, which none of them can have.
	unreadable   map[string]error
	unreadableAt uint64
	newer        map[LayerID]bool

	log
}

func newLedger(store Store) *ledger {
	return &ledger{
		store: store, captures: map[string]capture{}, users: map[LayerID]uint32{}, candidates: map[string]*candidate{},
		unread: map[string]bool{}, unreadable: map[string]error{}, newer: map[LayerID]bool{},
		log: log{changedCaptures: map[string]bool{}, changedCandidates: map[string]bool{}},
	}
}

func (l *ledger) update(u hostrpc.LedgerUpdate) error {
	for _, id := range slices.Concat(u.Roots, u.Released) {
		if err := hostrpc.CheckID("capture", id); err != nil {
			return err
		}
	}
	for _, w := range u.Written {
		l.noteWritten(w)
	}
	for _, id := range u.Roots {
		if _, known := l.captures[id]; known {
			l.setRoot(id, true)
		} else if l.unreadable[id] == nil {
			l.unread[id] = true
		}
	}
	for _, id := range u.Released {
		if _, known := l.captures[id]; known {
			l.release(id)
		} else {
			delete(l.unreadable, id)
			l.unread[id] = false
		}
	}
	return nil
}

// noteWritten ignores what is malformed, so that one host cannot stop collection.
func (l *ledger) noteWritten(w hostrpc.HostWritten) {
	claim := func(c *candidate) *candidate {
		if _, lost := l.losses[w.Host]; lost { // it is back, and may go again before it has handed this in
			c.await(w.Host)
		}
		c.unclaimed = false
		return c
	}
	for text, packs := range w.Layers {
		if id, ok := parseLayerID(text); ok && packs >= 0 && packs <= maxPacks {
			claim(l.restart(id.name())).Packs = packs
			if len(l.unreadable) > 0 && w.After >= l.unreadableAt {
				l.newer[id] = true
			}
		}
	}
	for id, m := range w.Captures {
		if _, known := l.captures[id]; !known && hostrpc.CheckID("capture", id) == nil && len(m.Layers)%len(LayerID{}) == 0 {
			if l.learn(id, m); !l.captures[id].root {
				claim(l.candidates[CaptureFolder+id])
			}
		}
	}
}

// maxPacks is the number of packs in the largest layer.
const maxPacks = 1 << 17

// learn records the manifest of a capture that was not known.
func (l *ledger) learn(id string, m hostrpc.ManifestSummary) {
	root := l.unread[id] || l.unreadable[id] != nil
	delete(l.unread, id)
	delete(l.unreadable, id)
	l.changedCaptures[l.put(id, m.Layers, uint32(m.Bytes)).id()] = true
	if root {
		l.setRoot(id, true)
		return
	}
	for layer := range l.captures[id].eachLayer() {
		if l.users[layer] == 0 && l.candidates[layer.name()] == nil { // the report of its upload was lost
			l.restart(layer.name()).unclaimed = true
		}
	}
	l.release(id)
}

func (l *ledger) put(id string, layers []byte, bytes uint32) capture {
	c := capture{record: id + string(layers), idLength: uint8(len(id)), bytes: bytes}
	l.captures[c.id()] = c
	return c
}

// setRoot replaces the entry of a known capture, and counts its layers.
func (l *ledger) setRoot(id string, root bool) capture {
	c := l.captures[id]
	if c.root == root {
		return c
	}
	c.root = root
	l.captures[c.id()] = c
	for layer := range c.eachLayer() {
		if root {
			l.users[layer]++
		} else if l.users[layer]--; l.users[layer] == 0 {
			delete(l.users, layer)
		}
	}
	return c
}

// release is for a known capture that is not a root, and may have been in use until now. It and those of its layers
// that no root has are candidates from now on.
func (l *ledger) release(id string) {
	l.restart(CaptureFolder + id)
	for layer := range l.setRoot(id, false).eachLayer() {
		if l.users[layer] == 0 {
			l.restart(layer.name())
		}
	}
}

// restart returns the candidate with that name, which may be new, and forgets that any sweep has found it unused.
func (l *ledger) restart(name string) *candidate {
	c := l.candidates[name]
	if c == nil {
		c = &candidate{}
		l.candidates[name] = c
	}
	c.Since, c.Cleared, c.unusedFrom = 0, false, 0
	l.changedCandidates[name] = true
	return c
}

// drop removes a candidate, because a root needs it or it has been deleted.
func (l *ledger) drop(name string) {
	if l.candidates[name].stored {
		l.changedCandidates[name] = true
	} else {
		delete(l.changedCandidates, name)
	}
	delete(l.candidates, name)
}

func (c *candidate) await(host string) {
	if !slices.Contains(c.Awaits, host) {
		c.Awaits = append(c.Awaits, host)
	}
}

// readManifests reads those that are unread. What it has read before an error stays known.
func (l *ledger) readManifests(ctx context.Context) error {
	if len(l.unread) == 0 {
		return nil
	}
	var mu sync.Mutex
	lostTrack := false
	err := inParallel(ctx, slices.Collect(maps.Keys(l.unread)), func(ctx context.Context, id string) error {
		m, err := l.store.Manifest(ctx, id)
		mu.Lock()
		defer mu.Unlock()
		switch {
		case err == nil:
			l.learn(id, m)
			return nil
		case !errors.Is(err, rpc.Damaged):
			return err
		case l.unread[id]:
			l.unreadable[id], l.unreadableAt = err, l.step
			clear(l.newer)
		default:
			l.restart(CaptureFolder + id)
			lostTrack = true
		}
		delete(l.unread, id)
		return nil
	})
	if lostTrack { // a host that is silent now may have opened that capture, with any of these layers
		for _, c := range l.candidates {
			c.unusedFrom = 0
		}
	}
	if err == nil {
		l.unread = map[string]bool{} // a map never shrinks
	}
	return err
}

// inParallel calls f for each item, and stops at the first error.
func inParallel[T any](ctx context.Context, items []T, f func(context.Context, T) error) error {
	g, ctx := errgroup.WithContext(ctx)
	for first := range min(parallelReads, len(items)) {
		g.Go(func() error {
			for i := first; i < len(items); i += parallelReads {
				if err := ctx.Err(); err != nil {
					return err
				}
				if err := f(ctx, items[i]); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return g.Wait()
}
