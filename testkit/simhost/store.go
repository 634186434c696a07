package simhost

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// image is a capture's content.
type image struct {
	class        hostrpc.Class
	disk, memory string
	diskOnly     bool
}

// Store holds durable captures, one object each. The zero value is empty.
type Store struct {
	mu     sync.Mutex
	images map[string]image
	// id and collector are the store's own records.
	id, collector string
	probes        map[string]bool
	// condemned has the time at which each capture was first found unreferenced.
	condemned map[string]time.Time
	full      bool
	// registry maps references to what is Published.
	registry sync.Map
	volumes  volumes
}

func (s *Store) get(id string) (image, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	img, ok := s.images[id]
	return img, ok
}

func (s *Store) put(id string, img image) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.images == nil {
		s.images = map[string]image{}
	}
	s.images[id] = img
}

// Clone returns a copy of the store, with the same captures and identity.
func (s *Store) Clone() *Store {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &Store{images: maps.Clone(s.images), id: s.id, collector: s.collector}
}

// Copy stores a capture under another ID too.
func (s *Store) Copy(from, to string) {
	img, _ := s.get(from)
	s.put(to, img)
}

// Has reports whether the capture is in the store.
func (s *Store) Has(id string) bool {
	_, ok := s.get(id)
	return ok
}

// Remove deletes a capture.
func (s *Store) Remove(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.images, id)
}

// Captures lists the store.
func (s *Store) Captures() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.images))
}

// SetFull says whether hosts report the store as full.
func (s *Store) SetFull(full bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.full = full
}

// Condemned lists the captures that the last sweep kept for their grace period.
func (s *Store) Condemned() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.condemned))
}

// sweep deletes the garbage whose grace period is over.
func (s *Store) sweep(garbage []string, req hostrpc.SweepRequest) (result hostrpc.SweepResult) {
	s.mu.Lock()
	defer s.mu.Unlock()
	before := s.condemned
	s.condemned = map[string]time.Time{}
	for _, id := range garbage {
		since := cmp.Or(before[id], req.Now)
		if due := since.Add(req.Grace); req.Grace == 0 || !due.After(req.Now) {
			delete(s.images, id)
			result.Objects++
		} else if s.condemned[id] = since; result.Due.IsZero() || due.Before(result.Due) {
			result.Due = due
		}
	}
	return result
}
