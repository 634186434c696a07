package simhost

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// image is a capture's content.
type image struct {
	class        hostrpc.Class
	disk, memory string
	diskOnly     bool
}

// Store holds durable captures. To collection each is a manifest and layers of its own. The zero value is empty.
type Store struct {
	mu     sync.Mutex
	images map[string]*image
	// objects holds the ledger, and the layers of the captures whose manifests have been deleted.
	objects map[string][]byte
	// id and collector are the store's own records.
	id, collector string
	probes        map[string]bool
	// due says that the last sweep kept something for its grace period.
	due, full bool
	requests  atomic.Int64
	// registry maps references to what is Published.
	registry sync.Map
	volumes  volumes
}

func (s *Store) get(id string) (image, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if img := s.images[id]; img != nil {
		return *img, true
	}
	return image{}, false
}

func (s *Store) put(id string, img *image) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.images == nil {
		s.images = map[string]*image{}
	}
	s.images[id] = img
}

// Clone returns a copy of the store, with the same captures and identity.
func (s *Store) Clone() *Store {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &Store{images: maps.Clone(s.images), objects: maps.Clone(s.objects), id: s.id, collector: s.collector}
}

// Copy stores a capture under another ID too. The copy takes no memory but for that ID.
func (s *Store) Copy(from, to string) {
	s.mu.Lock()
	img := s.images[from]
	s.mu.Unlock()
	if img == nil {
		img = &image{}
	}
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

// InGracePeriod reports whether the last sweep kept something for its grace period.
func (s *Store) InGracePeriod() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.due
}
