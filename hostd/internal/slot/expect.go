package slot

import (
	"context"
	"slices"
	"time"
)

const (
	// expectTime is how long a paused sandbox has a slot kept for it.
	expectTime = 2 * time.Minute
	// expectDelay leaves the CPUs to the rest of the pause.
	expectDelay = 30 * time.Millisecond
)

// Expect gets one slot ready for the resume of a capture that was just made, unless the pool has
// its limit of those. Older ones are not displaced: a host that pauses faster than it resumes would
// otherwise fill slots only to throw them away.
func (p *Pool) Expect(l Load) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.expected) < p.maxExpected {
		p.expected = append(p.expected, &shelf{load: l, want: 1, expires: time.Now().Add(expectTime)})
		time.AfterFunc(expectDelay, p.Refill)
		time.AfterFunc(expectTime, p.Refill) // which also drops what has expired
	}
}

// takeExpected returns the slot that was kept for a resume, or nil.
func (p *Pool) takeExpected(ctx context.Context, l Load) *Slot {
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.IndexFunc(p.expected, func(sh *shelf) bool { return sh.load == l })
	if i < 0 {
		return nil
	}
	kept := p.expected[i]
	if stocked := kept.stocked; stocked != nil { // finishing a slot is sooner than starting another
		p.mu.Unlock()
		select {
		case <-stocked:
		case <-ctx.Done():
		}
		p.mu.Lock()
	}
	defer p.drop(func(sh *shelf) bool { return sh == kept })
	return p.pop(kept)
}

// Shed destroys the slots that are kept for resumes, and returns once they are gone.
func (p *Pool) Shed() {
	var slots []*Slot
	p.mu.Lock()
	for _, sh := range p.expected {
		slots, sh.slots, sh.want = append(slots, sh.slots...), nil, 0
	}
	p.expected = nil
	p.mu.Unlock()
	for _, s := range slots {
		s.Kill()
	}
	for _, s := range slots {
		p.maker.Destroy(s)
	}
}
