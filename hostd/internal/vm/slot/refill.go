package slot

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/await"
)

const (
	// refillDelay is how long the replacement of a slot waits for its guest's first answer. Making a
	// slot takes locks of the whole kernel, such as the cgroups', that a restore needs too.
	refillDelay = 250 * time.Millisecond
	// reviewInterval is how long an extra slot must go unused to be given up.
	reviewInterval = 30 * time.Second
	// makeTimeout bounds the making of one slot, which can wait out an outage of the store.
	makeTimeout = 3 * time.Minute
)

// Refill makes Run replace the slots that are missing.
func (p *Pool) Refill() { await.Nudge(p.wake) }

// replaceTaken refills at once if a stock is running low, and otherwise within refillDelay.
func (p *Pool) replaceTaken(st *stock) {
	if len(st.ready) == 0 || 2*len(st.ready) < st.want() {
		p.Refill()
	} else if now := time.Now(); !now.Before(p.refillAt) {
		p.refillAt = now.Add(refillDelay)
		time.AfterFunc(refillDelay, p.Refill)
	}
}

// Run makes the slots that the pool wants, until ctx ends.
func (p *Pool) Run(ctx context.Context) {
	var makers sync.WaitGroup
	defer makers.Wait()
	review := time.NewTicker(reviewInterval)
	defer review.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-p.wake:
		case <-review.C:
			p.review()
		}
		for ctx.Err() == nil {
			st, made := p.beginSlot()
			if st == nil {
				break
			}
			makers.Go(func() {
				defer close(made)
				p.finishSlot(ctx, st)
			})
		}
	}
}

func (p *Pool) review() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, st := range p.growing() {
		p.releaseAll(st.review())
	}
}

// beginSlot returns the stock for which to make a slot now, if any, and the channel to close afterwards.
func (p *Pool) beginSlot() (*stock, chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	p.drop(func(st *stock) bool { return !now.Before(st.expires) })
	st := p.neediest()
	if st == nil || p.making == p.limits.parallel {
		return nil, nil
	}
	p.making++
	st.making++
	st.made = make(chan struct{})
	return st, st.made
}

// neediest returns the stock that is furthest from full, or nil. A resume may never come, so its slot waits until the other
// stocks are half full.
func (p *Pool) neediest() *stock {
	emptiest := p.empty
	for _, st := range p.waiting {
		if st.fullness() <= emptiest.fullness() {
			emptiest = st
		}
	}
	if emptiest.fullness() >= 0.5 {
		for _, st := range p.expected {
			if st.fullness() == 0 {
				return st
			}
		}
	}
	if emptiest.fullness() >= 1 {
		return nil
	}
	return emptiest
}

// finishSlot makes the slot that beginSlot has counted.
func (p *Pool) finishSlot(ctx context.Context, st *stock) {
	limited, cancel := context.WithTimeout(ctx, makeTimeout)
	defer cancel()
	s, err := p.maker.Make(limited)
	if err == nil && st.load != (Load{}) {
		s, err = p.fill(limited, s, st.load)
	}
	if err != nil && ctx.Err() == nil {
		p.log.Warn("cannot make a slot ahead of time", "capture", st.load.Capture, "error", err)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	p.making--
	st.making--
	switch {
	case err == nil:
		st.ready = append(st.ready, s)
		p.releaseAll(st.trim())
	case st == p.empty:
		return // trying again at once would spin, so that is left to the next start or review
	default:
		p.dropStock(st)
	}
	p.Refill()
}

// expectTime is how long a paused sandbox has a slot kept for it.
const expectTime = 2 * time.Minute

// Expect gets one slot ready for the resume of a capture that was just made, unless the pool has
// its limit of those. Older ones are not displaced: a host that pauses faster than it resumes would
// otherwise fill slots only to throw them away.
func (p *Pool) Expect(l Load) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.expected) < p.limits.resumes {
		p.expected = append(p.expected, &stock{load: l, base: 1, expires: time.Now().Add(expectTime)})
		p.Refill()
		time.AfterFunc(expectTime, p.Refill) // which also drops what has expired
	}
}

// takeExpected returns the slot that was kept for a resume, or nil.
func (p *Pool) takeExpected(ctx context.Context, l Load) *Slot {
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.IndexFunc(p.expected, func(st *stock) bool { return st.load == l })
	if i < 0 {
		return nil
	}
	kept := p.expected[i]
	if made := kept.made; made != nil { // finishing a slot is sooner than starting another
		p.mu.Unlock()
		select {
		case <-made:
		case <-ctx.Done():
		}
		p.mu.Lock()
	}
	defer p.dropStock(kept)
	return p.pop(kept)
}

// DropExpected destroys the slots that are kept for resumes, and returns once they are gone.
func (p *Pool) DropExpected() { p.destroy(p.retireExpected()) }

// retireExpected stops keeping slots for resumes, and returns those that were ready.
func (p *Pool) retireExpected() (slots []*Slot) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, st := range p.expected {
		slots = append(slots, st.retire()...)
	}
	p.expected = nil
	return slots
}
