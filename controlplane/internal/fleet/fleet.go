// Package fleet knows the hosts from their reports, reaches them, and chooses among them. Nothing
// here is stored: a new leader learns it all again within one report interval.
package fleet

import (
	"cmp"
	"context"
	"crypto/tls"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	// upFor is how long a report counts as a sign of life.
	upFor = 10 * hostrpc.ReportInterval
	// restartWait is how long a call waits for a host that is restarting or has a fault.
	restartWait = 15 * time.Second
	// goneAfter is the silence after which nothing waits for a host any more.
	goneAfter = time.Minute
)

// Status is what is known of one host.
type Status struct {
	ID string
	// Report is the latest. It is zero, as is SeenAt, if none has come since this process started.
	hostrpc.Report
	SeenAt time.Time
	// Silence is the time since the last report, or since one was first expected.
	Silence  time.Duration
	Cordoned bool
	// Starting counts the starts that run or wait on the host.
	Starting int

	severed bool
}

// Up reports whether the host reports on time.
func (s Status) Up() bool { return !s.SeenAt.IsZero() && s.Expected() }

// Expected reports whether the host is up, or a new leader has yet to hear its first report.
func (s Status) Expected() bool { return s.Silence < upFor && !s.severed }

// Ready reports whether the host can start VMs.
func (s Status) Ready() bool { return s.Up() && s.Fault == "" }

// Gone reports whether the host has been silent for longer than a restart takes, or was given up on.
func (s Status) Gone() bool { return s.Silence > goneAfter || s.severed }

// Fleet is safe for concurrent use.
type Fleet struct {
	tlsFor func(host string) *tls.Config
	ctx    context.Context
	cancel context.CancelFunc

	mu      sync.Mutex
	hosts   map[string]*host
	changed await.Signal
	// all lists the hosts that were not removed.
	all []*host
	// cached holds, by capture, the hosts that have it among their recent ones.
	cached  map[string]map[*host]bool
	scratch []candidate
}

// usage counts VMs, and the memory that they were configured with.
type usage struct{ vms, memoryMiB int }

func (u *usage) add(other usage, times int) {
	u.vms, u.memoryMiB = u.vms+times*other.vms, u.memoryMiB+times*other.memoryMiB
}

type host struct {
	fleet     *Fleet
	id        string
	conns     map[*conn]bool
	transport *http.Transport
	report    hostrpc.Report
	seenAt    time.Time
	since     time.Time
	// reported is closed by the next report.
	reported chan struct{}
	liveVMs  int
	// refusing says that a connection has failed since the last report.
	refusing bool

	cordoned, severed, removed bool

	// slots bounds concurrent starts. It is made on the first report, which gives the host's size.
	slots     *semaphore.Weighted
	slotCount int
	// starting counts the starts that run or wait for a slot.
	starting usage
	// placed counts those, and the VMs that have started since the last report.
	placed usage
	// recent lists captures whose data the host probably has, newest last.
	recent []string
}

// New returns a fleet with no hosts. tlsFor gives the client configuration for one host.
func New(tlsFor func(host string) *tls.Config) *Fleet {
	f := &Fleet{tlsFor: tlsFor, hosts: map[string]*host{}, cached: map[string]map[*host]bool{}}
	f.ctx, f.cancel = context.WithCancel(context.Background())
	return f
}

// Close ends all waiting for hosts, and closes idle connections.
func (f *Fleet) Close() {
	f.cancel()
	f.mu.Lock()
	all := slices.Collect(maps.Values(f.hosts))
	f.mu.Unlock()
	for _, h := range all {
		h.transport.CloseIdleConnections()
	}
}

// host needs f.mu.
func (f *Fleet) host(id string) *host {
	h, ok := f.hosts[id]
	if !ok {
		h = &host{fleet: f, id: id, conns: map[*conn]bool{}, since: time.Now(), reported: make(chan struct{}), transport: f.newTransport(id)}
		f.hosts[id], f.all = h, append(f.all, h)
	}
	return h
}

func (h *host) status() Status { return h.statusAt(time.Now()) }

func (h *host) statusAt(at time.Time) Status {
	return Status{
		ID: h.id, Report: h.report, SeenAt: h.seenAt, Silence: at.Sub(h.since),
		Cordoned: h.cordoned, Starting: h.starting.vms, severed: h.severed,
	}
}

// wake and notify need f.mu.
func (h *host) wake() {
	close(h.reported)
	h.reported = make(chan struct{})
}

func (f *Fleet) notify() {
	f.changed.Raise()
}

// Observe takes in a host's report.
func (f *Fleet) Observe(id string, r hostrpc.Report) {
	live := r.LiveVMs()
	f.mu.Lock()
	defer f.mu.Unlock()
	h := f.host(id)
	if h.removed {
		return
	}
	before := h.status()
	h.report, h.seenAt, h.since, h.liveVMs, h.placed = r, time.Now(), time.Now(), live, h.starting
	h.severed, h.refusing = false, false
	if h.slots == nil {
		h.slotCount = max(minStartSlots, startSlotsPerCPU*r.CPUs)
		h.slots = semaphore.NewWeighted(int64(h.slotCount))
	}
	// This is how a new leader learns where the templates are cached.
	for _, capture := range r.Waiting {
		if !f.cached[capture][h] {
			h.remember(capture)
		}
	}
	h.wake()
	if !before.Up() || before.Fault != r.Fault || before.Class != r.Class || !maps.Equal(before.Labels, r.Labels) {
		f.notify()
	}
}

// Changed returns a channel that is closed when a host next comes up or changes what it can run.
func (f *Fleet) Changed() <-chan struct{} {
	return f.changed.Next()
}

// Status returns what is known of a host, and expects reports from it from now on.
func (f *Fleet) Status(id string) Status {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.host(id).status()
}

// Ready returns the hosts that can start VMs and are not cordoned, by ID. It copies them all, so
// it is not for the path of a request.
func (f *Fleet) Ready() []Status {
	f.mu.Lock()
	defer f.mu.Unlock()
	var ready []Status
	for _, h := range f.all {
		if s := h.status(); s.Ready() && !s.Cordoned {
			ready = append(ready, s)
		}
	}
	slices.SortFunc(ready, func(a, b Status) int { return cmp.Compare(a.ID, b.ID) })
	return ready
}
