package collection

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/collection/ledger"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testsize"
)

func pick[T any](m *model, items []T) (item T, ok bool) {
	if len(items) == 0 {
		return item, false
	}
	return items[m.rand.IntN(len(items))], true
}

// change does one thing that users, hosts or faults could do at any instant.
func (m *model) change() {
	defer m.notePins()
	h, _ := pick(m, m.hosts)
	v, running := pick(m, h.vms)
	held, holding := pick(m, sorted(h.held))
	root, rooted := pick(m, sorted(m.durable))
	_, lost := m.lost[h.name]
	// The leader reaches only a host that reports. A lost one has to hand in before it gets other work.
	directed := !h.silent && !lost
	switch n := m.rand.IntN(100); {
	case n < 4 && directed: // an image
		m.capture(h, []layerID{m.newLayer(h, true)})
	case n < 18 && directed && rooted && !m.aside[ledger.CaptureFolder+root]:
		h.vms = append(h.vms, &vm{mapped: m.layers[root], chain: slices.Clone(m.layers[root])})
	case n >= 18 && n < 32 && running: // a capture, which leaves out some layers, and may add another's drive
		v.chain = append(slices.DeleteFunc(v.chain, func(layerID) bool { return m.rand.IntN(3) == 0 }), m.newLayer(h, true))
		if rooted && directed && n < 21 {
			v.chain = append(v.chain, m.layers[root]...)
		}
		if id := m.capture(h, v.chain); n%2 == 0 {
			m.upload(h, id)
		}
	case n >= 32 && n < 35 && running: // data moves to the store without a capture
		v.chain = append(v.chain, m.newLayer(h, true))
	case n == 35 && directed: // an upload that is abandoned
		m.newLayer(h, false)
	case n >= 36 && n < 50 && holding && directed:
		if m.record(h, held); n == 36 && m.faults > 0 { // the sweeper will not learn its layers
			delete(h.written.Captures, held)
			m.aside[ledger.CaptureFolder+held] = true
		}
	case n >= 50 && n < 53 && holding && directed:
		delete(h.held, held)
	case n >= 53 && n < 65 && running && directed:
		h.vms = slices.DeleteFunc(h.vms, func(other *vm) bool { return other == v })
	case n >= 65 && n < 77 && rooted:
		m.release(root)
	case n >= 77 && n < 82:
		h.silent = true
	case n >= 82 && n < 92:
		h.silent = false
	case n == 92 && h.silent && !lost:
		m.lose(h)
	case n == 93 && lost && !h.silent: // it hands in what it had
		for _, v := range h.vms {
			m.capture(h, v.chain)
		}
		for _, id := range sorted(h.held) {
			m.record(h, id)
		}
		h.vms = nil
		delete(m.lost, h.name)
	case n == 94: // the storage server restarts
		h.vms, h.written, h.pass, h.pins, h.sweeper = nil, hostrpc.Written{}, "", nil, &ledger.Sweeper{}
	case n == 95 && m.backup == nil:
		m.backup = maps.Clone(m.durable)
	case n == 96 && m.backup != nil:
		m.backup, m.changed[""] = nil, true
	case n == 97 && rooted && m.faults > 0:
		m.aside[ledger.CaptureFolder+root] = true
	case n == 98:
		clear(m.aside)
	}
}

// lose gives up on a silent host. Raft then keeps the last durable capture of each of its sandboxes, which has the layers
// that they share with others. The model leaves those out, so that collection has to keep what only this host has.
func (m *model) lose(h *host) {
	vms := h.vms
	for _, id := range sorted(h.held) {
		vms = append(vms, &vm{chain: m.layers[id]})
	}
	h.vms, h.held = nil, map[string]bool{}
	others := m.needed()
	shared := func(id layerID) bool { return others[layerName(id)] != "" }
	for _, v := range vms {
		h.vms = append(h.vms, &vm{chain: slices.DeleteFunc(slices.Concat(v.mapped, v.chain), shared)})
	}
	m.lost[h.name] = m.now
}

// disturb does one thing that happens only between two passes. It reports whether another leader makes the next.
func (m *model) disturb() (elected bool) {
	m.now = m.now.Add(time.Duration(1+m.rand.IntN(40)) * time.Minute)
	switch n := m.rand.IntN(40); {
	case n >= 32 && len(m.frozen) > 0:
		thaw := m.frozen[0]
		m.frozen = m.frozen[1:]
		thaw()
	case n == 0 && m.faults > 0:
		if key, ok := pick(m, slices.DeleteFunc(sorted(m.objects), func(key string) bool { return !strings.HasPrefix(key, ledger.Folder) })); ok {
			m.objects[key] = []byte("damaged")
		}
	case n == 1 && m.backup != nil: // the backup is restored and confirmed, and hosts let go of all else
		m.durable, m.backup, m.collector = m.backup, nil, m.now.String()
		clear(m.lost)
		for _, h := range m.hosts {
			h.vms, h.held = nil, map[string]bool{}
		}
		return true
	}
	return m.rand.IntN(12) == 0
}

// stored lists what is in the store, but for the ledger.
func (m *model) stored() []string {
	return slices.DeleteFunc(sorted(m.objects), func(key string) bool { return strings.HasPrefix(key, ledger.Folder) })
}

// garbage lists what is in the store and is not needed.
func (m *model) garbage() []string {
	needed := m.needed()
	return slices.DeleteFunc(m.stored(), func(key string) bool {
		name, _, _ := strings.Cut(key, ".")
		return needed[name] != ""
	})
}

// seed stores a root as the first release did, of which nobody tells the ledger.
func (m *model) seed(layers ...layerID) string {
	h := &host{held: map[string]bool{}}
	id := m.capture(h, append(slices.Clone(layers), m.newLayer(h, true)))
	m.record(h, id)
	return id
}

func (m *model) pass(c *Collector, o Options) Result {
	m.t.Helper()
	o.Sweeper = "h0"
	result, err := c.Pass(m.t.Context(), o)
	ensure.NoError(m.t, err)
	return result
}

func TestCollectionDeletesNothingThatIsNeededAndInTheEndAllElse(t *testing.T) {
	deleted := 0
	for seed := range uint64(testsize.Pick(24, 200)) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			m := newModel(t, seed, 3)
			m.faults = []float64{0, 0.003, 0.03}[seed%3]
			m.seed(m.layers[m.seed()]...)
			m.release(m.seed())
			m.meddle = func() {
				for m.rand.IntN(2) == 0 {
					m.change()
				}
			}
			c, sweeper := &Collector{Cluster: m}, m.hosts[0]
			for range 50 {
				if m.disturb() {
					c = &Collector{Cluster: m}
				}
				for range m.rand.IntN(30) {
					m.change()
				}
				if sweeper.silent {
					sweeper, _ = pick(m, m.hosts)
				}
				result, _ := c.Pass(t.Context(), Options{Sweeper: sweeper.name, Grace: time.Duration(m.rand.IntN(2)) * time.Hour, Audit: m.rand.IntN(10) == 0})
				deleted += result.Objects
			}

			m.faults, m.meddle = 0, nil
			clear(m.aside)
			clear(m.lost)
			for _, h := range m.hosts {
				h.silent = false
			}
			m.pass(c, Options{Audit: true})
			if left := m.garbage(); len(left) > 0 {
				t.Errorf("an audit left %v", left)
			}
			for id := range m.durable {
				m.release(id)
			}
			m.backup, m.changed[""] = nil, true
			for _, h := range m.hosts {
				h.vms, h.held = nil, nil
			}
			if m.pass(c, Options{}); len(m.objects) > 0 {
				t.Errorf("with nothing needed, a pass without an audit left %v", sorted(m.objects))
			}
		})
	}
	if deleted == 0 {
		t.Error("no pass deleted anything among the changes")
	}
}

func TestRequestsFollowWhatWasReleased(t *testing.T) {
	requests := func(stored int) int {
		m := newModel(t, 1, 2)
		template := m.layers[m.seed()]
		var ids []string
		for range stored {
			ids = append(ids, m.seed(template...))
		}
		m.pass(&Collector{Cluster: m}, Options{})
		m.requests = 0
		c := &Collector{Cluster: m} // a new leader, whose sweeper reads the ledger and no manifest
		m.pass(c, Options{})
		for _, id := range ids[:100] {
			m.release(id)
		}
		if m.pass(c, Options{Grace: time.Hour}).Objects > 0 {
			t.Error("there was no grace period")
		}
		m.now = m.now.Add(time.Hour)
		if result := m.pass(c, Options{Grace: time.Hour}); result.Objects != 300 || len(m.garbage()) > 0 {
			t.Errorf("the pass gave %+v, and left %v", result, m.garbage())
		}
		return m.requests
	}
	if small, large := requests(200), requests(10_000); large > small || small > 120 {
		t.Errorf("freeing 100 captures took %d requests in a small store, and %d in a large one", small, large)
	}
}

func TestCollectionGoesOnThoughSomeHostIsAlwaysSilent(t *testing.T) {
	m := newModel(t, 1, 3)
	template, c := m.seed(), &Collector{Cluster: m}
	for _, h := range m.hosts {
		h.vms = []*vm{{mapped: m.layers[template]}}
	}
	m.release(m.seed())
	m.hosts[1].silent = true
	if result := m.pass(c, Options{}); result.Objects > 0 || result.Unanswered != 2 || result.Silent["h1"] == nil {
		t.Errorf("the first pass gave %+v", result)
	}
	m.hosts[1].silent, m.hosts[2].silent = false, true
	if result := m.pass(c, Options{}); result.Objects != 3 || result.Unanswered > 0 {
		t.Errorf("the second pass gave %+v", result)
	}
}

// Each host has answered once without the layer, and yet one of them has it.
func TestALayerThatPassesFromOneSilentHostToAnotherIsKept(t *testing.T) {
	for _, manifestLost := range []bool{false, true} {
		m := newModel(t, 1, 3)
		first, c, a, b := m.seed(), &Collector{Cluster: m}, m.hosts[1], m.hosts[2]
		m.pass(c, Options{})
		second := m.capture(a, m.layers[first])
		m.release(first)
		a.silent = true
		m.pass(c, Options{})

		a.silent = false
		m.record(a, second)
		a.written, m.aside[ledger.CaptureFolder+second] = hostrpc.Written{}, manifestLost
		b.vms, b.silent = []*vm{{mapped: m.layers[second]}}, true
		m.release(second)
		// Only the first manifest goes. Even that waits if it is unknown what the silent host may have opened.
		want := slices.DeleteFunc(m.stored(), func(key string) bool { return key == ledger.CaptureFolder+first && !manifestLost })
		if m.pass(c, Options{}); !slices.Equal(m.stored(), want) {
			t.Errorf("the pass left %v, want %v", m.stored(), want)
		}
	}
}

func TestAMissingManifestHoldsBackOnlyTheLayersThatItMayName(t *testing.T) {
	m := newModel(t, 1, 1)
	older, c, h := m.seed(), &Collector{Cluster: m}, m.hosts[0]
	missing := m.seed(m.layers[older]...)
	m.aside[ledger.CaptureFolder+missing] = true
	m.release(older)
	if result := m.pass(c, Options{}); result.Objects != 1 || !strings.Contains(result.Unreadable, missing) {
		t.Errorf("the first pass gave %+v", result)
	}
	newer := m.capture(h, []layerID{m.newLayer(h, true)})
	m.record(h, newer)
	m.pass(c, Options{})
	m.release(newer)
	if result := m.pass(c, Options{}); result.Objects != 3 {
		t.Errorf("the pass after a later capture's release gave %+v", result)
	}
	m.release(missing)
	if m.pass(c, Options{}); len(m.garbage()) > 1 {
		t.Errorf("after the release of the broken capture, %v is left", m.garbage())
	}
}

func TestAnAuditComesOnceADayWhoeverLeads(t *testing.T) {
	m := newModel(t, 1, 1)
	m.seed()
	m.pass(&Collector{Cluster: m}, Options{})
	m.newLayer(&host{}, true) // its host dies before it can say so
	m.now = m.now.Add(auditInterval - time.Minute)
	c := &Collector{Cluster: m}
	early := m.pass(c, Options{})
	m.now = m.now.Add(time.Minute)
	if due := m.pass(c, Options{}); early.Objects != 0 || due.Objects != 2 {
		t.Errorf("the passes gave %+v and %+v", early, due)
	}
}
