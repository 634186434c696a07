// Package await waits for a time or for a change.
package await

import (
	"context"
	"sync"
	"time"
)

// Sleep returns after d, or as soon as ctx ends. It reports whether ctx is still alive.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Nudge wakes the goroutine that receives from a channel with room for one. It never waits.
func Nudge(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// PollInterval returns how long to wait before checking a condition again: twenty times as long as the
// last check took, from 20 ms to 1 s. On a slow machine a fixed rate would take the processor from the
// work that is awaited.
func PollInterval(check time.Duration) time.Duration {
	return min(max(20*check, 20*time.Millisecond), time.Second)
}

// Signal wakes all who wait. It costs no allocation while nobody does. The zero value is ready.
type Signal struct {
	mu sync.Mutex
	c  chan struct{}
}

// Next returns a channel that the next Raise closes. Call it before looking at the condition.
func (s *Signal) Next() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.c == nil {
		s.c = make(chan struct{})
	}
	return s.c
}

// Raise closes the channel that Next has given out.
func (s *Signal) Raise() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.c != nil {
		close(s.c)
		s.c = nil
	}
}
