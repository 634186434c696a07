package vms

import (
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
)

// traffic keeps a pause for idleness from cutting off a request that is on its way to the guest.
type traffic struct {
	mu      sync.Mutex
	pausing map[string]bool
	// routed holds two generations of the times at which requests were routed.
	routed  [2]map[string]time.Time
	rotated time.Time
}

// inTransit is the longest that a routed request is taken to need to reach its host.
const inTransit = 500 * time.Millisecond

// NoteTraffic notes a request, and reports whether it must wait for the sandbox's lock.
func (o *Owner) NoteTraffic(id string) (pausing bool) {
	t := &o.traffic
	t.mu.Lock()
	defer t.mu.Unlock()
	at := time.Now()
	if at.Sub(t.rotated) > inTransit {
		t.routed, t.rotated = [2]map[string]time.Time{{}, t.routed[0]}, at
	}
	t.routed[0][id] = at
	return t.pausing[id]
}

// HoldTraffic makes new requests wait, and reports whether an earlier one may not have arrived yet.
func (o *Owner) HoldTraffic(id string) (release func(), busy bool) {
	t := &o.traffic
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.pausing == nil {
		t.pausing = map[string]bool{}
	}
	t.pausing[id] = true
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.pausing, id)
	}, time.Since(term.Latest(t.routed[0][id], t.routed[1][id])) < inTransit
}
