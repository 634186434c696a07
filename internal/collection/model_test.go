package collection

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/collection/ledger"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// The model is a cluster, its hosts and its store, as far as collection can tell them from real ones. The collector and
// the sweepers are real. Every choice comes from one seed, but for the order of the calls that run side by side.

var (
	errSlowDown = rpc.Errorf(rpc.Unavailable, "SlowDown")
	errMissing  = rpc.Errorf(rpc.Damaged, "missing")
)

type layerID = ledger.LayerID

type model struct {
	t    testing.TB
	mu   sync.Mutex // held by whatever a pass calls
	rand *rand.Rand
	now  time.Time
	// faults is the chance that a call or a request fails. meddle, unless it is nil, runs before each.
	faults float64
	meddle func()
	// frozen holds the calls that sweepers have got, and will serve long after the leader has given them up.
	frozen []func()

	objects  map[string][]byte
	requests int
	// aside holds the manifests that have gone missing, and will be put back.
	aside map[string]bool
	// layers has those of every capture that was ever made.
	layers    map[string][]layerID
	made      int
	collector string

	// What Raft has:
	durable, backup, changed map[string]bool
	lost                     map[string]time.Time
	hosts                    []*host
}

type host struct {
	name    string
	silent  bool
	vms     []*vm
	held    map[string]bool // captures
	written hostrpc.Written
	pass    string
	pins    map[string]bool // names as in ledger
	sweeper *ledger.Sweeper
}

// vm reads what it was started from, and builds its next capture on chain.
type vm struct{ mapped, chain []layerID }

func newModel(t testing.TB, seed uint64, hosts int) *model {
	m := &model{
		t: t, rand: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(1e9, 0), objects: map[string][]byte{}, aside: map[string]bool{},
		layers: map[string][]layerID{}, durable: map[string]bool{}, changed: map[string]bool{}, lost: map[string]time.Time{},
	}
	for i := range hosts {
		m.hosts = append(m.hosts, &host{name: fmt.Sprint("h", i), held: map[string]bool{}, sweeper: &ledger.Sweeper{}})
	}
	return m
}

func sorted[V any](set map[string]V) []string { return slices.Sorted(maps.Keys(set)) }

func layerName(id layerID) string { return ledger.LayerFolder + id.String() }

func keysOf(id layerID) []string { return []string{layerName(id) + ledger.IndexSuffix, id.PackKey(0)} }

// newLayer begins a layer's upload. If finish is set, it ends too.
func (m *model) newLayer(h *host, finish bool) (id layerID) {
	m.made++
	copy(id[:], fmt.Sprint(m.made))
	if h.written.Layers == nil {
		h.written.Layers = map[string]int{}
	}
	h.written.Layers[id.String()], m.objects[id.PackKey(0)] = 1, []byte{1}
	if finish {
		m.objects[keysOf(id)[0]] = []byte{1}
	}
	return id
}

// capture makes the host hold a new capture, whose manifest is not in the store yet.
func (m *model) capture(h *host, layers []layerID) string {
	m.made++
	id := fmt.Sprint("c", m.made)
	m.layers[id], h.held[id] = slices.Clone(layers), true
	return id
}

func (m *model) summary(id string) hostrpc.ManifestSummary {
	s := hostrpc.ManifestSummary{Bytes: 1}
	for _, layer := range m.layers[id] {
		s.Layers = append(s.Layers, layer[:]...)
	}
	return s
}

func (m *model) upload(h *host, id string) {
	if h.written.Captures == nil {
		h.written.Captures = map[string]hostrpc.ManifestSummary{}
	}
	h.written.Captures[id], m.objects[ledger.CaptureFolder+id] = m.summary(id), []byte{1}
}

// record uploads a held capture, and makes it durable.
func (m *model) record(h *host, id string) {
	m.upload(h, id)
	m.durable[id], m.changed[id] = true, true
	delete(h.held, id)
}

func (m *model) release(id string) {
	delete(m.durable, id)
	m.changed[id] = true
}

// holdings names what the host needs now.
func (m *model) holdings(h *host) map[string]bool {
	names := map[string]bool{}
	add := func(layers []layerID) {
		for _, id := range layers {
			names[layerName(id)] = true
		}
	}
	for id := range h.held {
		names[ledger.CaptureFolder+id] = true
		add(m.layers[id])
	}
	for _, v := range h.vms {
		add(v.mapped)
		add(v.chain)
	}
	return names
}

// notePins follows each change, as a real host's notes do.
func (m *model) notePins() {
	for _, h := range m.hosts {
		if h.pins != nil {
			maps.Copy(h.pins, m.holdings(h))
		}
	}
}

// needed says for each capture and layer why deleting it would lose data.
func (m *model) needed() map[string]string {
	why := map[string]string{}
	for _, h := range m.hosts {
		for name := range m.holdings(h) {
			why[name] = "host " + h.name
		}
	}
	for _, roots := range []map[string]bool{m.durable, m.backup} {
		for id := range roots {
			why[ledger.CaptureFolder+id] = "it is a root"
			for _, layer := range m.layers[id] {
				why[layerName(layer)] = "root " + id
			}
		}
	}
	return why
}

// enter begins a call or a request, and returns what ends it.
func (m *model) enter() (leave func()) {
	m.mu.Lock()
	if m.meddle != nil {
		m.meddle()
	}
	return m.mu.Unlock
}

func (m *model) fails() bool { return m.faults > 0 && m.rand.Float64() < m.faults }

// The model is a Cluster.

func (m *model) Now() time.Time { return m.now }

func (m *model) Reachable() (names []string) {
	defer m.enter()()
	for _, h := range m.hosts {
		if !h.silent {
			names = append(names, h.name)
		}
	}
	return names
}

func (m *model) Roots() iter.Seq[string] {
	defer m.enter()()
	m.changed = map[string]bool{}
	return slices.Values(append(sorted(m.durable), sorted(m.backup)...))
}

func (m *model) Read(begun map[string]bool) (r Reading, _ error) {
	defer m.enter()()
	if m.changed[""] {
		return r, ErrRootsUnknown
	} else if m.fails() {
		return r, errors.New("no quorum")
	}
	for _, id := range sorted(m.changed) {
		if m.durable[id] || m.backup[id] {
			r.Roots = append(r.Roots, id)
		} else {
			r.Released = append(r.Released, id)
		}
	}
	m.changed, r.Lost = map[string]bool{}, maps.Clone(m.lost)
	for _, h := range m.hosts {
		switch _, lost := m.lost[h.name]; {
		case begun[h.name]:
		case lost && h.silent, !lost && len(h.vms)+len(h.held) == 0:
			r.Idle = append(r.Idle, h.name)
		default:
			r.Absent = append(r.Absent, h.name)
		}
	}
	return r, nil
}

func (m *model) Client(name string) rpc.Client {
	h := m.hosts[slices.IndexFunc(m.hosts, func(h *host) bool { return h.name == name })]
	return rpc.Client{HTTP: &http.Client{Transport: link{m, h}}, Base: "http://" + name}
}

// link is the way to a host, which loses calls and replies.
type link struct {
	*model
	h *host
}

func (l link) RoundTrip(r *http.Request) (*http.Response, error) {
	leave := l.enter()
	lostCall, lostReply, sweeper := l.h.silent || l.fails(), l.fails(), l.h.sweeper
	freezes := r.URL.Path == string(hostrpc.Sweep) && l.faults > 0 && l.rand.IntN(8) == 0
	leave()
	if lostCall {
		return nil, errors.New("the call was lost")
	}
	mux, reply := http.NewServeMux(), httptest.NewRecorder()
	hostrpc.BeginCollection.Handle(mux, l.begin)
	hostrpc.Pins.Handle(mux, l.givePins)
	hostrpc.OpenLedger.Handle(mux, func(ctx context.Context, session string) (hostrpc.OpenLedgerReply, error) {
		return sweeper.Open(ctx, store{l.model}, session)
	})
	hostrpc.UpdateLedger.Handle(mux, func(_ context.Context, u hostrpc.LedgerUpdate) (rpc.Empty, error) {
		return rpc.Empty{}, sweeper.Update(u)
	})
	hostrpc.Audit.Handle(mux, func(ctx context.Context, req hostrpc.AuditRequest) (rpc.Empty, error) {
		return rpc.Empty{}, sweeper.Audit(ctx, req)
	})
	hostrpc.Sweep.Handle(mux, func(ctx context.Context, req hostrpc.SweepRequest) (hostrpc.SweepResult, error) {
		return sweeper.Sweep(ctx, req, func(ledger.Needed) {})
	})
	if freezes {
		defer l.enter()()
		l.h.silent, l.frozen = true, append(l.frozen, func() { mux.ServeHTTP(reply, r.WithContext(context.Background())) })
		return nil, errors.New("the host is frozen")
	}
	if mux.ServeHTTP(reply, r); lostReply {
		return nil, errors.New("the reply was lost")
	}
	return reply.Result(), nil
}

func (l link) begin(_ context.Context, c hostrpc.Collection) (rpc.Empty, error) {
	defer l.enter()()
	l.h.pass, l.h.pins = c.ID, l.holdings(l.h)
	return rpc.Empty{}, nil
}

func (l link) givePins(_ context.Context, c hostrpc.Collection) (list hostrpc.PinList, _ error) {
	defer l.enter()()
	if l.h.pass != c.ID {
		return list, rpc.Errorf(rpc.NotFound, "restarted")
	}
	for name := range l.h.pins {
		if id, ok := strings.CutPrefix(name, ledger.CaptureFolder); ok {
			list.Captures = append(list.Captures, id)
		} else {
			list.Layers = append(list.Layers, name[len(ledger.LayerFolder):])
		}
	}
	list.Written, l.h.written, l.h.pass, l.h.pins = l.h.written, hostrpc.Written{}, "", nil
	return list, nil
}

// store implements ledger.Store. A write or a delete that fails may still have taken effect.
type store struct{ *model }

func (s store) request(f func() error) error {
	defer s.enter()()
	if s.requests++; s.fails() {
		return errSlowDown
	}
	if err := f(); err != nil || !s.fails() {
		return err
	}
	return errSlowDown
}

func (s store) Collector(context.Context) (name string, err error) {
	err = s.request(func() error { name = s.collector; return nil })
	return name, err
}

func (s store) Get(_ context.Context, key string, _ int64) (data []byte, err error) {
	err = s.request(func() error {
		if data = s.objects[key]; data == nil || s.aside[key] {
			return errMissing
		}
		return nil
	})
	return data, err
}

func (s store) Manifest(ctx context.Context, id string) (hostrpc.ManifestSummary, error) {
	if _, err := s.Get(ctx, ledger.CaptureFolder+id, 1); err != nil {
		return hostrpc.ManifestSummary{}, err
	}
	defer s.enter()()
	return s.summary(id), nil
}

func (s store) LayerObjects(ctx context.Context, id layerID) ([]ledger.Object, error) {
	keys := keysOf(id)
	if _, err := s.Get(ctx, keys[0], 1); err != nil {
		return nil, err
	}
	return []ledger.Object{{Key: keys[0], Bytes: 1}, {Key: keys[1], Bytes: 1}}, nil
}

func (s store) Walk(_ context.Context, folder string, visit func([]ledger.Object)) error {
	var all []ledger.Object
	leave := s.enter()
	for key, data := range s.objects {
		if folder != "" && strings.HasPrefix(key, folder) && !s.aside[key] {
			all = append(all, ledger.Object{Key: key, Bytes: int64(len(data))})
		}
	}
	leave()
	for first := 0; first == 0 || first < len(all); first += 1000 {
		if err := s.request(func() error { return nil }); err != nil {
			return err
		}
		visit(all[first:min(first+1000, len(all))])
	}
	return nil
}

func (s store) Put(_ context.Context, key string, data []byte) error {
	return s.request(func() error { s.objects[key] = data; return nil })
}

// Delete is where the model checks safety.
func (s store) Delete(_ context.Context, objects []ledger.Object) error {
	for batch := range slices.Chunk(objects, 1000) {
		if err := s.request(func() error {
			needed := s.needed()
			for _, o := range batch {
				if name, _, _ := strings.Cut(o.Key, "."); needed[name] != "" {
					s.t.Errorf("%s was deleted, and is needed: %s", o.Key, needed[name])
				}
				if delete(s.objects, o.Key); s.fails() {
					return errSlowDown
				}
			}
			return nil
		}); err != nil {
			return err
		}
	}
	return nil
}
