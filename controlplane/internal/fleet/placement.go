package fleet

import (
	"cmp"
	"context"
	"errors"
	"math/bits"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	minStartSlots    = 16
	startSlotsPerCPU = 4
	// MaxQueuedStarts bounds the starts that run or wait on one host.
	MaxQueuedStarts = 1024
	recentCaptures  = 128
	// sample is how many hosts with room a placement compares, so that its cost does not grow with
	// the fleet. It also looks at that many of the hosts that have the data.
	sample = 12
	// lateAfter is the silence after which a host, though still up, is the last choice.
	lateAfter = 3 * hostrpc.ReportInterval
)

// ErrNoMatch means that hosts are ready, and none of them is or will soon be suitable.
var ErrNoMatch = errors.New("no host is suitable")

// Need describes a VM to place.
type Need struct {
	// CaptureFor says whether the host is suitable, and which capture it would start from.
	CaptureFor func(Status) (capture string, ok bool)
	// Captures lists what CaptureFor can return, so that the hosts that have the data are found.
	Captures  []string
	MemoryMiB int
	// Selector holds the labels that the host must have.
	Selector hostrpc.Labels
	// Near is the host to use for as long as it has room.
	Near string
	// Avoid lists hosts that are out of the question.
	Avoid []string
	// OrCordoned accepts a cordoned host if no other will do.
	OrCordoned bool
	// Spread, unless it is nil, counts the VM's siblings by host. Place prefers the host that has
	// the fewest, and counts the VM in.
	Spread map[string]int

	// everyHost looks at all hosts, and not at a sample.
	everyHost bool
}

// NeedAny is for work that any host with the labels can do.
func NeedAny(selector hostrpc.Labels) Need {
	return Need{Selector: selector, CaptureFor: func(Status) (string, bool) { return "", true }}
}

// candidate is a suitable host.
type candidate struct {
	*host
	capture string
	crowded bool
	cost    [9]int
}

func byCost(a, b candidate) int {
	if order := slices.Compare(a.cost[:], b.cost[:]); order != 0 {
		return order
	}
	return cmp.Compare(a.id, b.id)
}

// fitnessCosts is how many of the first costs say whether a host can take work at all.
const fitnessCosts = 3

// weigh gives the order in which hosts are preferred.
func (h *host) weigh(need *Need, capture string, silence time.Duration) candidate {
	vms, freeMiB := h.liveVMs+h.placed.vms, h.report.MemoryAvailableMiB-h.placed.memoryMiB
	overcommitted := h.report.MaxCommittedMiB > 0 && h.report.CommittedMiB+h.placed.memoryMiB+need.MemoryMiB > h.report.MaxCommittedMiB
	full := h.report.MaxVMs > 0 && vms >= h.report.MaxVMs || h.starting.vms >= MaxQueuedStarts || h.report.MemoryShort || h.report.DiskShort || overcommitted
	tight := freeMiB < need.MemoryMiB
	// Load goes up in coarse steps, so that among hosts that are alike the cached data decides: one
	// for each quarter of the memory in use, and one for each doubling of the VMs per CPU.
	load := bits.Len(uint(vms / max(h.report.CPUs, 1)))
	if total := h.report.MemoryMiB; total > 0 {
		load += 4 * (total - freeMiB) / total
	}
	return candidate{h, capture, h.cordoned || full || tight, [...]int{
		penalty(h.cordoned),
		penalty(h.refusing || silence > lateAfter),
		4*penalty(full) + 2*penalty(h.report.MemoryMiB < need.MemoryMiB) + penalty(tight),
		penalty(need.Near != "" && need.Near != h.id),
		need.Spread[h.id],
		h.starting.vms / h.slotCount,
		load,
		penalty(!h.fleet.cached[capture][h]),
		-freeMiB,
	}}
}

func penalty(bad bool) int {
	if bad {
		return 1
	}
	return 0
}

// search collects suitable hosts, and what there is to say if it finds none.
type search struct {
	need     *Need
	at       time.Time
	found    []candidate
	withRoom int

	unsuitable, cordoned, worthWaiting bool
	fault                              *host
}

func (s *search) consider(h *host) {
	need := s.need
	if slices.Contains(need.Avoid, h.id) || !h.seenAt.IsZero() && !h.report.Suits(need.Selector) {
		return
	}
	status := h.statusAt(s.at)
	capture, ok := need.CaptureFor(status)
	switch {
	case h.cordoned && !need.OrCordoned:
		s.cordoned = s.cordoned || ok || status.SeenAt.IsZero()
	case status.Ready() && ok:
		c := h.weigh(need, capture, status.Silence)
		s.found, s.withRoom = append(s.found, c), s.withRoom+penalty(!c.crowded)
	case status.Ready():
		s.unsuitable = true
	case status.Up() && (ok || status.Class == hostrpc.Class{}):
		s.worthWaiting, s.fault = true, h
	case !status.Gone() && (ok || status.SeenAt.IsZero()):
		s.worthWaiting = true
	}
}

// find needs f.mu. It returns suitable hosts in no order, some of them twice, and has looked at all
// hosts if none of those has room. With an error, worthWaiting says whether waiting may help.
func (f *Fleet) find(need *Need) (_ []candidate, worthWaiting bool, _ error) {
	s := search{need: need, at: time.Now(), found: f.scratch[:0], worthWaiting: len(f.all) == 0}
	if len(f.all) > sample && !need.everyHost {
		if h, ok := f.hosts[need.Near]; ok {
			s.consider(h)
		}
		for _, capture := range need.Captures {
			left := sample
			for h := range f.cached[capture] {
				s.consider(h)
				if left--; left == 0 {
					break
				}
			}
		}
		s.withRoom = 0
	}
	for i, first := 0, rand.N(len(f.all)+1); i < len(f.all) && (s.withRoom < sample || need.everyHost); i++ {
		s.consider(f.all[(first+i)%len(f.all)])
	}
	switch f.scratch = s.found; {
	case len(s.found) > 0:
		return s.found, true, nil
	case s.fault != nil:
		return nil, s.worthWaiting, rpc.Errorf(rpc.Unavailable, "host %s (%s) cannot start sandboxes: %s", s.fault.id, s.fault.report.Hostname, s.fault.report.Fault)
	case s.unsuitable:
		return nil, s.worthWaiting, ErrNoMatch
	case s.cordoned:
		return nil, s.worthWaiting, rpc.Errorf(rpc.Unavailable, "every suitable host is cordoned")
	case len(need.Selector) > 0:
		return nil, s.worthWaiting, rpc.Errorf(rpc.Unavailable, "no ready host has %s", need.Selector.Wish())
	}
	return nil, s.worthWaiting, rpc.Errorf(rpc.Unavailable, "no host is ready")
}

// choose calls use, under f.mu, with hosts that suit the need. If there are none, it waits briefly
// for one that is restarting or has a fault.
func (f *Fleet) choose(ctx context.Context, need *Need, use func([]candidate) error) error {
	for began := time.Now(); ; {
		f.mu.Lock()
		changed := f.changed.Next()
		found, worthWaiting, err := f.find(need)
		if err == nil {
			err, worthWaiting = use(found), false
		}
		f.mu.Unlock()
		// A caller that avoids hosts has a refusal to fall back on.
		if !worthWaiting || len(need.Avoid) > 0 {
			return err
		}
		select {
		case <-changed:
		case <-time.After(restartWait - time.Since(began)):
			return err
		case <-ctx.Done():
			return err
		}
	}
}

// Candidates returns some of the ready hosts that suit the need, best first. If there are none, it
// waits briefly for one that is restarting or has a fault. The error is ErrNoMatch or rpc.Unavailable.
func (f *Fleet) Candidates(ctx context.Context, need Need) (hosts []Status, err error) {
	err = f.choose(ctx, &need, func(found []candidate) error {
		slices.SortFunc(found, byCost)
		for _, c := range slices.Compact(found) {
			hosts = append(hosts, c.status())
		}
		return nil
	})
	return hosts, err
}

// Fittest is Candidates for long work. It looks at every host, and leaves out those that are late or
// have no room, unless no other is better off.
func (f *Fleet) Fittest(ctx context.Context, need Need) (hosts []Status, err error) {
	need.everyHost = true
	err = f.choose(ctx, &need, func(found []candidate) error {
		slices.SortFunc(found, byCost)
		for _, c := range found {
			if slices.Equal(c.cost[:fitnessCosts], found[0].cost[:fitnessCosts]) {
				hosts = append(hosts, c.status())
			}
		}
		return nil
	})
	return hosts, err
}

// Check says whether Candidates would find a host without waiting.
func (f *Fleet) Check(need Need) error {
	_, err := f.Room(need)
	return err
}

// Room is Check, and also says whether one of the hosts is below its limit of VMs and has the memory.
func (f *Fleet) Room(need Need) (bool, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	found, _, err := f.find(&need)
	return slices.ContainsFunc(found, func(c candidate) bool { return !c.crowded }), err
}

// Spot is a VM's place on a host, and in that host's queue of starts.
type Spot struct {
	Host    Status
	Capture string
	// Crowded says that no suitable host seems to have room.
	Crowded bool

	host     *host
	vm       usage
	admitted bool
}

// Place chooses the best host and counts the VM against it, in one step, so that a burst spreads.
// It waits and fails as Candidates does, and is rpc.Busy if the queue is full. Call Done when the
// start has ended.
func (f *Fleet) Place(ctx context.Context, need Need) (spot *Spot, err error) {
	err = f.choose(ctx, &need, func(found []candidate) error {
		c := slices.MinFunc(found, byCost)
		if c.starting.vms >= MaxQueuedStarts {
			return rpc.Errorf(rpc.Busy, "%d sandboxes are waiting to start", MaxQueuedStarts)
		}
		spot = &Spot{Host: c.status(), Capture: c.capture, Crowded: c.crowded, host: c.host, vm: usage{1, need.MemoryMiB}}
		c.starting.add(spot.vm, 1)
		c.placed.add(spot.vm, 1)
		c.remember(c.capture)
		if need.Spread != nil {
			need.Spread[c.id]++
		}
		return nil
	})
	return spot, err
}

// Wait waits, in order of arrival, for the turn to start. It is rpc.Busy if ctx ends first.
func (s *Spot) Wait(ctx context.Context) error {
	if s.admitted = s.host.slots.Acquire(ctx, 1) == nil; !s.admitted {
		return rpc.Errorf(rpc.Busy, "too many sandboxes are waiting to start")
	}
	return nil
}

// Done gives up the place in the queue. A VM that started counts until the host's next report.
func (s *Spot) Done(started bool) {
	if s.admitted {
		s.host.slots.Release(1)
	}
	s.host.fleet.mu.Lock()
	defer s.host.fleet.mu.Unlock()
	if s.host.starting.add(s.vm, -1); !started {
		s.host.placed.add(s.vm, -1)
	}
}

// Remember notes that the host has the capture's data, which makes it the better place to start it.
func (f *Fleet) Remember(id, capture string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.host(id).remember(capture)
}

func (h *host) remember(capture string) {
	cached := h.fleet.cached
	if cached[capture][h] {
		h.recent = slices.DeleteFunc(h.recent, func(c string) bool { return c == capture })
	} else if cached[capture] == nil {
		cached[capture] = map[*host]bool{}
	}
	cached[capture][h], h.recent = true, append(h.recent, capture)
	h.forget(len(h.recent) - recentCaptures)
}

// forget drops the n captures that were remembered longest ago.
func (h *host) forget(n int) {
	for ; n > 0; n-- {
		hosts := h.fleet.cached[h.recent[0]]
		if delete(hosts, h); len(hosts) == 0 {
			delete(h.fleet.cached, h.recent[0])
		}
		h.recent = h.recent[1:]
	}
}

// AwaitReport waits for the host's next report, and says whether it came within restartWait of since.
func (f *Fleet) AwaitReport(ctx context.Context, id string, since time.Time) bool {
	f.mu.Lock()
	reported := f.host(id).reported
	f.mu.Unlock()
	select {
	case <-reported:
		return true
	case <-time.After(restartWait - time.Since(since)):
	case <-ctx.Done():
	}
	return false
}
