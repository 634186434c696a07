package simhost

import (
	"maps"
	"slices"
	"sync"

	"github.com/warren-vm/warren/internal/hostrpc"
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
	// registry maps references to what is Published.
	registry sync.Map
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

// Clone returns another store with the same captures.
func (s *Store) Clone() *Store {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &Store{images: maps.Clone(s.images)}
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
