package slot

import (
	"context"
	"slices"
	"time"
)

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
