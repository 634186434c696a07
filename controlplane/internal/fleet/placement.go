package fleet

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/rpc"
)

const (
	minStartSlots    = 16
	startSlotsPerCPU = 4
	// MaxQueuedStarts bounds the starts that run or wait on one host.
	MaxQueuedStarts = 1024
	recentCaptures  = 128
)

// ErrNoMatch means that hosts are ready, and none of them is or will soon be suitable.
var ErrNoMatch = errors.New("no host is suitable")

// Need describes a VM to place.
type Need struct {
	// CaptureFor says whether the host is suitable, and which capture it would start from.
	CaptureFor func(Status) (capture string, ok bool)
	MemoryMiB  int
}

// Candidates returns the ready hosts that suit the need, best first. If there are none, it waits
// briefly for one that is restarting or has a fault. The error is ErrNoMatch or rpc.Unavailable.
func (f *Fleet) Candidates(ctx context.Context, need Need) ([]Status, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		changed := f.Changed()
		hosts, hope, err := f.rank(need)
		if err == nil || !hope {
			return hosts, err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, err
		}
	}
}

// Check says whether Candidates would find a host without waiting.
func (f *Fleet) Check(need Need) error {
	_, _, err := f.rank(need)
	return err
}

// rank orders hosts by whether the VM fits in the memory really available, then by whether it
// would have to queue, then by whether its data is there, and last by free memory.
func (f *Fleet) rank(need Need) (hosts []Status, hope bool, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	type candidate struct {
		Status
		cost []int
	}
	var candidates []candidate
	var unsuitable bool
	hope = len(f.hosts) == 0
	for _, h := range f.hosts {
		s := h.status()
		capture, ok := need.CaptureFor(s)
		switch {
		case s.Ready() && ok:
			freeMiB := s.MemoryAvailableMiB - h.placedMiB
			cost := []int{penalty(freeMiB < need.MemoryMiB), h.starting / h.slotCount, penalty(!slices.Contains(h.recent, capture)), -freeMiB}
			candidates = append(candidates, candidate{s, cost})
		case s.Ready():
			unsuitable = true
		case s.Up() && (ok || s.Class == Status{}.Class):
			hope, err = true, rpc.Errorf(rpc.Unavailable, "host %s (%s) cannot start sandboxes: %s", s.ID, s.Hostname, s.Fault)
		case !s.Gone() && (ok || s.SeenAt.IsZero()):
			hope = true
		}
	}
	switch {
	case len(candidates) > 0:
	case err != nil:
		return nil, hope, err
	case unsuitable:
		return nil, hope, ErrNoMatch
	default:
		return nil, hope, rpc.Errorf(rpc.Unavailable, "no host is ready")
	}
	slices.SortFunc(candidates, func(a, b candidate) int {
		return cmp.Or(slices.Compare(a.cost, b.cost), cmp.Compare(a.ID, b.ID))
	})
	for _, c := range candidates {
		hosts = append(hosts, c.Status)
	}
	return hosts, true, nil
}

func penalty(bad bool) int {
	if bad {
		return 1
	}
	return 0
}

// Admit waits, in order of arrival, for a turn to start a VM on a host that Candidates returned.
// It is rpc.Busy if the queue is full or ctx ends first. Call done when the start has ended.
func (f *Fleet) Admit(ctx context.Context, id, capture string, memoryMiB int) (done func(), err error) {
	f.mu.Lock()
	h := f.host(id)
	if h.starting >= MaxQueuedStarts {
		f.mu.Unlock()
		return nil, rpc.Errorf(rpc.Busy, "%d sandboxes are waiting to start", MaxQueuedStarts)
	}
	h.starting++
	h.placedMiB += memoryMiB
	h.remember(capture)
	slots := h.slots
	f.mu.Unlock()

	leave := func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		h.starting--
	}
	if slots.Acquire(ctx, 1) != nil {
		leave()
		return nil, rpc.Errorf(rpc.Busy, "too many sandboxes are waiting to start")
	}
	return func() { slots.Release(1); leave() }, nil
}

// Remember notes that the host has the capture's data, which makes it the better place to start it.
func (f *Fleet) Remember(id, capture string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.host(id).remember(capture)
}

func (h *host) remember(capture string) {
	h.recent = append(slices.DeleteFunc(h.recent, func(c string) bool { return c == capture }), capture)
	h.recent = h.recent[max(0, len(h.recent)-recentCaptures):]
}

// AwaitReport waits for the host's next report, and says whether it came before the patience that
// began at since ran out.
func (f *Fleet) AwaitReport(ctx context.Context, id string, since time.Time) bool {
	f.mu.Lock()
	reported := f.host(id).reported
	f.mu.Unlock()
	select {
	case <-reported:
		return true
	case <-time.After(patience - time.Since(since)):
	case <-ctx.Done():
	}
	return false
}
