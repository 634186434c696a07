package volume

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

var errOutage = rpc.Errorf(rpc.Unavailable, "the store is down")

type memoryStore struct {
	mu      sync.Mutex
	objects map[string][]byte
}

func (m *memoryStore) all() map[string][]byte {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.objects)
}

// set deletes the object if data is nil.
func (m *memoryStore) set(key string, data []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.objects == nil {
		m.objects = map[string][]byte{}
	}
	if m.objects[key] = data; data == nil {
		delete(m.objects, key)
	}
}

func (m *memoryStore) bytes() (total int) {
	for _, data := range m.all() {
		total += len(data)
	}
	return total
}

func (m *memoryStore) keys(suffix string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m.all())), func(key string) bool { return !strings.HasSuffix(key, suffix) })
}

// storeView is one host's way to the store.
type storeView struct {
	*memoryStore
	// before, if set, can fail or delay a request.
	before         func(action, key string) error
	unconfirmed    atomic.Bool
	sent, received atomic.Int64
}

func (v *storeView) begin(action, key string) error {
	if v.before == nil {
		return nil
	}
	return v.before(action, key)
}

func (v *storeView) Put(_ context.Context, key string, data []byte) error {
	err := v.begin("put", key)
	if err == nil {
		v.set(key, append([]byte{}, data...))
		v.sent.Add(int64(len(data)))
	}
	return err
}

func (v *storeView) find(key string) ([]byte, error) {
	if err := v.begin("get", key); err != nil {
		return nil, err
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if data, ok := v.objects[key]; ok {
		return data, nil
	}
	return nil, store.ErrNotFound
}

func (v *storeView) Get(_ context.Context, key string, _ int64) ([]byte, error) {
	data, err := v.find(key)
	v.received.Add(int64(len(data)))
	return bytes.Clone(data), err
}

func (v *storeView) ReadAt(_ context.Context, key string, p []byte, off int64) error {
	data, err := v.find(key)
	if err == nil {
		v.received.Add(int64(copy(p, data[off:])))
	}
	return err
}

func (v *storeView) List(_ context.Context, prefix string) (objects []store.Object, _ error) {
	err := v.begin("list", prefix)
	for key, data := range v.all() {
		if err == nil && strings.HasPrefix(key, prefix) {
			objects = append(objects, store.Object{Key: key, Bytes: int64(len(data))})
		}
	}
	return objects, err
}

func (v *storeView) Delete(_ context.Context, objects []store.Object) error {
	for _, o := range objects {
		if err := v.begin("delete", o.Key); err != nil {
			return err
		}
		v.set(o.Key, nil)
	}
	return nil
}

func (v *storeView) CheckMayDelete(context.Context) error {
	if v.unconfirmed.Load() {
		return rpc.Errorf(rpc.Conflict, "the cluster is not confirmed")
	}
	return nil
}
