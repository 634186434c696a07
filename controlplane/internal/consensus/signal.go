package consensus

import "sync"

// signal wakes all who wait. It costs no allocation while nobody does.
type signal struct {
	mu sync.Mutex
	c  chan struct{}
}

// next returns a channel that the next raise closes. Call it before looking at the condition.
func (s *signal) next() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.c == nil {
		s.c = make(chan struct{})
	}
	return s.c
}

func (s *signal) raise() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.c != nil {
		close(s.c)
		s.c = nil
	}
}
