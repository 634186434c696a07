package slot

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
)

const (
	// Each of the captures used last has slots filled and waiting for it, until it falls idle.
	waitingCaptures   = 8
	waitingPerCapture = 2
	waitingIdleLimit  = 10 * time.Minute

	// refillDelay leaves the CPUs to a guest that has just started, unless its shelf is bare or it
	// has answered its first request.
	refillDelay = 1500 * time.Millisecond
	// makeTimeout bounds the making of one slot, which can wait out an outage of the store.
	makeTimeout = 3 * time.Minute
)

// shelf holds slots that are alike.
type shelf struct {
	load    Load // zero for empty slots
	want    int
	slots   []*Slot
	expires time.Time
	stocked chan struct{} // nil, or closed once the slot that was begun last is made
}

// Pool keeps slots ready, so that a start has nothing to make.
type Pool struct {
	maker *Maker
	wake  chan struct{}
	timer *time.Timer // wakes the refill later
	tasks sync.WaitGroup

	mu      sync.Mutex
	empty   *shelf
	waiting []*shelf // least recently used first

	expected    []*shelf // see Expect
	maxExpected int
}

// NewPool returns a pool that keeps spare empty slots, and up to resumes for Expect, while Run runs.
func NewPool(maker *Maker, spare, resumes int) *Pool {
	p := &Pool{maker: maker, wake: make(chan struct{}, 1), empty: &shelf{want: spare}, maxExpected: resumes}
	p.timer = time.AfterFunc(0, p.Refill)
	return p
}

// Take returns a slot that is ready for Boot or Restore. With shared, it keeps more waiting for
// the same load.
func (p *Pool) Take(ctx context.Context, l Load, shared bool) (*Slot, error) {
	if s := p.takeExpected(ctx, l); s != nil {
		return s, nil
	}
	s, filled := p.take(l, shared && !l.Boot)
	if filled {
		return s, nil
	}
	if s == nil {
		var err error
		if s, err = p.maker.Make(ctx); err != nil {
			return nil, err
		}
	}
	return p.fill(ctx, s, l)
}

// TakeOther is Take for a capture of a class other than the host's own. Nothing is kept ready for
// those. It is rpc.Invalid if the host lacks that release of the VMM.
func (p *Pool) TakeOther(ctx context.Context, l Load, class hostrpc.Class) (*Slot, error) {
	driver, ok := p.maker.OtherDrivers[class]
	if !ok {
		return nil, rpc.Errorf(rpc.Invalid, "its memory was captured on %s and this host is %s; it can start here from its disk alone",
			class, p.maker.Driver.Class())
	}
	s, err := p.maker.makeFor(ctx, driver)
	if err != nil {
		return nil, err
	}
	return p.fill(ctx, s, l)
}

func (p *Pool) fill(ctx context.Context, s *Slot, l Load) (*Slot, error) {
	if err := p.maker.Fill(ctx, s, l); err != nil {
		p.Release(s)
		return nil, err
	}
	return s, nil
}

func (p *Pool) take(l Load, shared bool) (s *Slot, filled bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	from := p.empty
	if shared {
		if sh := p.shelfFor(l); len(sh.slots) > 0 {
			from = sh
		}
	}
	s = p.pop(from)
	if len(from.slots) == 0 {
		p.Refill()
	} else {
		p.timer.Reset(refillDelay)
	}
	return s, s != nil && from != p.empty
}

// shelfFor returns the load's shelf, as the most recently used.
func (p *Pool) shelfFor(l Load) *shelf {
	sh := &shelf{load: l, want: waitingPerCapture}
	if i := slices.IndexFunc(p.waiting, func(sh *shelf) bool { return sh.load == l }); i >= 0 {
		sh = p.waiting[i]
		p.waiting = slices.Delete(p.waiting, i, i+1)
	} else if len(p.waiting) == waitingCaptures {
		oldest := p.waiting[0]
		p.drop(func(sh *shelf) bool { return sh == oldest })
	}
	sh.expires = time.Now().Add(waitingIdleLimit)
	p.waiting = append(p.waiting, sh)
	return sh
}

func (p *Pool) pop(sh *shelf) *Slot {
	for len(sh.slots) > 0 {
		s := sh.slots[0]
		sh.slots = sh.slots[1:]
		if !s.dead() {
			return s
		}
		p.Release(s)
	}
	return nil
}

// drop removes the shelves of filled slots that match.
func (p *Pool) drop(match func(*shelf) bool) {
	for _, shelves := range [...]*[]*shelf{&p.waiting, &p.expected} {
		*shelves = slices.DeleteFunc(*shelves, func(sh *shelf) bool {
			if !match(sh) {
				return false
			}
			p.retire(sh)
			return true
		})
	}
}

func (p *Pool) retire(sh *shelf) {
	for _, s := range sh.slots {
		p.Release(s)
	}
	sh.slots, sh.want = nil, 0
}

// Release kills a slot's VMM now, and removes the slot in the background.
func (p *Pool) Release(s *Slot) {
	s.Kill()
	p.tasks.Go(func() { p.maker.Destroy(s) })
}

// Waiting lists the captures for which slots are kept.
func (p *Pool) Waiting() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	var ids []string
	for _, sh := range slices.Concat(p.waiting, p.expected) {
		ids = append(ids, sh.load.Capture)
	}
	return ids
}

// Forget stops keeping slots for the captures.
func (p *Pool) Forget(captures []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.drop(func(sh *shelf) bool { return slices.Contains(captures, sh.load.Capture) })
}

// Flush discards every slot that is kept or being made, as when their volumes are gone.
func (p *Pool) Flush() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.drop(func(*shelf) bool { return true })
	fresh := &shelf{want: p.empty.want}
	p.retire(p.empty)
	p.empty = fresh
}

// Refill makes Run replace the slots that are missing.
func (p *Pool) Refill() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// Run keeps the shelves stocked until ctx ends.
func (p *Pool) Run(ctx context.Context) {
	tidy := time.NewTicker(time.Minute)
	defer tidy.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-p.wake:
		case <-tidy.C:
		}
		for sh := p.lacking(); sh != nil && ctx.Err() == nil; sh = p.lacking() {
			if err := p.stock(ctx, sh); err != nil {
				if ctx.Err() == nil {
					p.maker.Logger.Warn("cannot make a slot ahead of time", "capture", sh.load.Capture, "error", err)
				}
				p.Forget([]string{sh.load.Capture})
				break
			}
		}
	}
}

// lacking returns the shelf that needs a slot most, if any does.
func (p *Pool) lacking() *shelf {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.drop(func(sh *shelf) bool { return time.Now().After(sh.expires) })
	var neediest *shelf
	for _, sh := range append([]*shelf{p.empty}, p.waiting...) {
		if len(sh.slots) < sh.want && (neediest == nil || len(sh.slots) <= len(neediest.slots)) {
			neediest = sh
		}
	}
	if i := slices.IndexFunc(p.expected, func(sh *shelf) bool { return len(sh.slots) == 0 }); neediest == nil && i >= 0 {
		return p.expected[i]
	}
	return neediest
}

func (p *Pool) stock(ctx context.Context, sh *shelf) error {
	ctx, cancel := context.WithTimeout(ctx, makeTimeout)
	defer cancel()
	stocked := make(chan struct{})
	defer close(stocked)
	p.mu.Lock()
	sh.stocked = stocked
	p.mu.Unlock()
	s, err := p.maker.Make(ctx)
	if err != nil {
		return err
	}
	if sh.load != (Load{}) {
		err = p.maker.Fill(ctx, s, sh.load)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil || len(sh.slots) >= sh.want {
		p.Release(s)
		return err
	}
	sh.slots = append(sh.slots, s)
	return nil
}

// Close destroys the kept slots and waits for the released ones. Run must have returned.
func (p *Pool) Close() {
	p.timer.Stop()
	p.Flush()
	p.tasks.Wait()
}
