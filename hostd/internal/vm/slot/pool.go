package slot

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// Each of the captures used last has slots filled and waiting for it, until it falls idle.
	waitingPerCapture = 2
	waitingIdleLimit  = 10 * time.Minute

	// forkTime is how long after a capture's first use its starts add empty slots instead of filled
	// ones. A fork's children all start in that time, and no more starts follow them.
	forkTime = 10 * time.Second
	// noGrowthTime is how long after FreeMemory the pool does not grow. While memory is short, FreeMemory comes more often.
	noGrowthTime = 15 * time.Second
)

// slotMaker is the part of Maker that a pool uses.
type slotMaker interface {
	Make(ctx context.Context) (*Slot, error)
	makeOther(ctx context.Context, class hostrpc.Class) (*Slot, error)
	Fill(ctx context.Context, s *Slot, l Load) error
	Destroy(s *Slot)
}

// Pool keeps slots ready, so that a start has nothing to make. It grows by one for each start that finds none, and shrinks
// again when slots go unused.
type Pool struct {
	maker  slotMaker
	log    *slog.Logger
	limits limits
	wake   chan struct{}
	tasks  sync.WaitGroup // that destroy slots

	mu          sync.Mutex
	empty       *stock
	waiting     []*stock  // for shared captures, least recently used first
	expected    []*stock  // see Expect
	making      int       // slots, for all stocks together
	refillAt    time.Time // when the last refill that was put off is due
	growthAfter time.Time // see noGrowthTime
}

// NewPool returns a pool that keeps spare empty slots, and up to resumes for Expect, while Run runs.
// Either can be Auto.
func NewPool(maker *Maker, spare, resumes int) *Pool {
	return newPool(maker, maker.Logger, maker.hostSize().limits(spare, resumes))
}

func newPool(maker slotMaker, log *slog.Logger, l limits) *Pool {
	p := &Pool{maker: maker, log: log, limits: l, wake: make(chan struct{}, 1), empty: &stock{base: l.spare}}
	p.Refill()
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
	s, err := p.maker.makeOther(ctx, class)
	if err != nil {
		return nil, err
	}
	return p.fill(ctx, s, l)
}

func (m *Maker) makeOther(ctx context.Context, class hostrpc.Class) (*Slot, error) {
	driver, ok := m.OtherDrivers[class]
	if !ok {
		return nil, rpc.Errorf(rpc.Invalid, "its memory was captured on %s and this host is %s; it can start here from its disk alone",
			class, m.Driver.Class())
	}
	return m.makeFor(ctx, driver)
}

func (p *Pool) fill(ctx context.Context, s *Slot, l Load) (*Slot, error) {
	if err := p.maker.Fill(ctx, s, l); err != nil {
		p.Release(s)
		return nil, err
	}
	return s, nil
}

// take returns the best slot that is ready, or nil.
func (p *Pool) take(l Load, shared bool) (s *Slot, filled bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	grown := false
	if shared {
		st := p.stockFor(l)
		if s = p.pop(st); s != nil {
			p.replaceTaken(st)
			return s, true
		}
		grown = time.Since(st.firstUse) >= forkTime && p.grow(st)
	}
	if s = p.pop(p.empty); s == nil && !grown && !p.limits.fixedSpare {
		p.grow(p.empty)
	}
	if grown {
		p.Refill()
	}
	p.replaceTaken(p.empty)
	return s, false
}

// grow makes a stock keep one more slot, if the pool may.
func (p *Pool) grow(st *stock) bool {
	extra := p.empty.extra
	for _, st := range p.waiting {
		extra += st.extra
	}
	if extra >= p.limits.extra || time.Now().Before(p.growthAfter) {
		return false
	}
	st.extra++
	return true
}

// stockFor returns the load's stock, as the most recently used.
func (p *Pool) stockFor(l Load) *stock {
	st := &stock{load: l, base: waitingPerCapture, firstUse: time.Now()}
	if i := slices.IndexFunc(p.waiting, func(st *stock) bool { return st.load == l }); i >= 0 {
		st = p.waiting[i]
		p.waiting = slices.Delete(p.waiting, i, i+1)
	} else if len(p.waiting) == p.limits.captures {
		p.dropStock(p.waiting[0])
	}
	st.expires = time.Now().Add(waitingIdleLimit)
	p.waiting = append(p.waiting, st)
	return st
}

// pop takes a stock's oldest slot whose VMM has not died, or returns nil.
func (p *Pool) pop(st *stock) *Slot {
	for len(st.ready) > 0 {
		s := st.ready[0]
		st.ready = st.ready[1:]
		st.unused = min(st.unused, len(st.ready))
		if !s.dead() {
			return s
		}
		p.Release(s)
	}
	return nil
}

// drop removes the stocks of filled slots that match.
func (p *Pool) drop(match func(*stock) bool) {
	for _, stocks := range [...]*[]*stock{&p.waiting, &p.expected} {
		*stocks = slices.DeleteFunc(*stocks, func(st *stock) bool {
			if !match(st) {
				return false
			}
			p.releaseAll(st.retire())
			return true
		})
	}
}

func (p *Pool) dropStock(st *stock) { p.drop(func(other *stock) bool { return other == st }) }

// Release kills a slot's VMM now, and removes the slot in the background.
func (p *Pool) Release(s *Slot) {
	s.Kill()
	p.tasks.Go(func() { p.maker.Destroy(s) })
}

func (p *Pool) releaseAll(slots []*Slot) {
	for _, s := range slots {
		p.Release(s)
	}
}

// Waiting lists the captures for which slots are kept.
func (p *Pool) Waiting() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	var ids []string
	for _, st := range slices.Concat(p.waiting, p.expected) {
		ids = append(ids, st.load.Capture)
	}
	return ids
}

// Forget stops keeping slots for the captures.
func (p *Pool) Forget(captures []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.drop(func(st *stock) bool { return slices.Contains(captures, st.load.Capture) })
}

// FreeMemory gives memory back. It destroys the slots that are kept for resumes and those that demand has
// added, and returns once they are gone.
func (p *Pool) FreeMemory() {
	var slots []*Slot
	p.mu.Lock()
	p.growthAfter = time.Now().Add(noGrowthTime)
	for _, st := range p.growing() {
		st.extra = 0
		slots = append(slots, st.trim()...)
	}
	p.mu.Unlock()
	p.destroy(append(slots, p.retireExpected()...))
}

// growing returns the stocks that follow demand.
func (p *Pool) growing() []*stock { return append([]*stock{p.empty}, p.waiting...) }

// destroy returns once the slots are gone.
func (p *Pool) destroy(slots []*Slot) {
	var destroying sync.WaitGroup
	for _, s := range slots {
		destroying.Go(func() { p.maker.Destroy(s) })
	}
	destroying.Wait()
}

// Flush discards every slot that is kept or being made, as when the storage server has died.
func (p *Pool) Flush() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.drop(func(*stock) bool { return true })
	p.releaseAll(p.empty.retire())
	p.empty = &stock{base: p.limits.spare}
}

// Close destroys the kept slots and waits for the released ones. Run must have returned.
func (p *Pool) Close() {
	p.Flush()
	p.tasks.Wait()
}
