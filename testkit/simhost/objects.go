package simhost

import (
	"context"
	"hash/fnv"
	"maps"
	"slices"
	"strings"

	"github.com/warren-vm/warren/internal/collection/ledger"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// What the storage server asks of S3.
const (
	// pageObjects is the size of a page of a listing, and of a batch of deletes.
	pageObjects = 1000
	// checkRequests reads the store's two records, before each write of the ledger and each batch of deletes.
	checkRequests = 2
	// A write, and a read that finds nothing, also read the store's identity. A missing manifest is asked for three times.
	putRequests, missRequests, manifestTries = 2, 2, 3
)

var errMissing = rpc.Errorf(rpc.Damaged, "the object is missing from the store")

// Requests counts those that collection would have made of S3 so far.
func (s *Store) Requests() int64 { return s.requests.Load() }

// Leftovers counts the objects of layers that are still there although their captures have been deleted.
func (s *Store) Leftovers() (n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for key := range s.objects {
		if strings.HasPrefix(key, ledger.LayerFolder) {
			n++
		}
	}
	return n
}

// layersOf gives a capture a layer for its disk and, unless that is all, for its memory and its device state.
func layersOf(id string, img *image) []ledger.LayerID {
	var layer ledger.LayerID
	hash := fnv.New128a()
	_, _ = hash.Write([]byte(id)) // never fails
	hash.Sum(layer[:0])
	layers := []ledger.LayerID{layer, layer, layer}
	layers[1][0] ^= 0x40
	layers[2][0] ^= 0x80
	if img.diskOnly {
		return layers[:1]
	}
	return layers
}

// objectsOf gives each layer one pack. Every object of a simulated store has one byte.
func objectsOf(layer ledger.LayerID) []ledger.Object {
	return []ledger.Object{{Key: ledger.LayerFolder + layer.String() + ledger.IndexSuffix, Bytes: 1}, {Key: layer.PackKey(0), Bytes: 1}}
}

func summaryOf(id string, img *image) hostrpc.ManifestSummary {
	summary := hostrpc.ManifestSummary{Bytes: 1}
	for _, layer := range layersOf(id, img) {
		summary.Layers = append(summary.Layers, layer[:]...)
	}
	return summary
}

// objectStore implements ledger.Store for one host.
type objectStore struct {
	*Store
	host *Host
}

func (s objectStore) Collector(context.Context) (string, error) {
	s.requests.Add(checkRequests)
	s.host.mu.Lock()
	defer s.host.mu.Unlock()
	if s.host.cfg.Store != s.Store {
		return "", rpc.Errorf(rpc.NotFound, "the host has restarted with another store")
	}
	return s.host.told.Collector, s.host.checkMayDelete()
}

func (s objectStore) Manifest(_ context.Context, id string) (hostrpc.ManifestSummary, error) {
	img, ok := s.get(id)
	if !ok {
		s.requests.Add(manifestTries * missRequests)
		return hostrpc.ManifestSummary{}, errMissing
	}
	s.requests.Add(1)
	return summaryOf(id, &img), nil
}

func (s objectStore) LayerObjects(ctx context.Context, layer ledger.LayerID) ([]ledger.Object, error) {
	objects := objectsOf(layer)
	if _, err := s.Get(ctx, objects[0].Key, 1); err != nil {
		return nil, err
	}
	return objects, nil
}

func (s objectStore) Get(_ context.Context, key string, _ int64) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	data, ok := s.objects[key]
	if !ok {
		s.requests.Add(missRequests)
		return nil, errMissing
	}
	s.requests.Add(1)
	return data, nil
}

func (s objectStore) Walk(_ context.Context, folder string, visit func([]ledger.Object)) error {
	var page []ledger.Object
	flush := func() {
		s.requests.Add(1)
		visit(page)
		page = page[:0]
	}
	add := func(objects ...ledger.Object) {
		for _, o := range objects {
			if len(page) == pageObjects {
				flush()
			}
			page = append(page, o)
		}
	}
	var images map[string]*image
	s.mu.Lock()
	objects := maps.Clone(s.objects)
	if folder == ledger.CaptureFolder || folder == ledger.LayerFolder {
		images = maps.Clone(s.images)
	}
	s.mu.Unlock()
	for id, img := range images {
		if folder == ledger.CaptureFolder {
			add(ledger.Object{Key: folder + id, Bytes: 1})
			continue
		}
		for _, layer := range layersOf(id, img) {
			add(objectsOf(layer)...)
		}
	}
	for key, data := range objects {
		if folder != "" && strings.HasPrefix(key, folder) {
			add(ledger.Object{Key: key, Bytes: int64(len(data))})
		}
	}
	flush()
	return nil
}

func (s objectStore) Put(ctx context.Context, key string, data []byte) error {
	if _, err := s.Collector(ctx); err != nil {
		return err
	}
	s.requests.Add(putRequests)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.putObject(key, data)
	return nil
}

// putObject needs s.mu.
func (s *Store) putObject(key string, data []byte) {
	if s.objects == nil {
		s.objects = map[string][]byte{}
	}
	s.objects[key] = data
}

func (s objectStore) Delete(ctx context.Context, objects []ledger.Object) error {
	for batch := range slices.Chunk(objects, pageObjects) {
		if _, err := s.Collector(ctx); err != nil {
			return err
		}
		s.requests.Add(1)
		s.mu.Lock()
		for _, o := range batch {
			s.deleteObject(o.Key)
		}
		s.mu.Unlock()
	}
	return nil
}

// deleteObject needs s.mu.
func (s *Store) deleteObject(key string) {
	delete(s.objects, key)
	id, ok := strings.CutPrefix(key, ledger.CaptureFolder)
	if !ok || s.images[id] == nil {
		return
	}
	for _, layer := range layersOf(id, s.images[id]) {
		for _, o := range objectsOf(layer) {
			s.putObject(o.Key, []byte{0})
		}
	}
	delete(s.images, id)
}
