package volume

import (
	"container/list"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/singleflight"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// sumBytes is how much of a copy one checksum covers.
	sumBytes = 32 << 10
	// The cache takes at most one part in diskShare of its disk, and one in freeShare of what is free. It
	// may have minCacheBytes down to the reserve, since without it each read would fetch a segment.
	diskShare     = 10
	freeShare     = 4
	minCacheBytes = 16 * segmentBytes
)

// cache holds the host's copies of stored segments, for all its volumes. It is safe for concurrent use.
type cache struct {
	// space measures the disk.
	space   func() (free, total uint64)
	fetches singleflight.Group

	mu     sync.Mutex
	byPath map[string]*list.Element
	// order has the copy that was used last in front.
	order list.List
	bytes int64
}

// cached is a copy, which is a file.
type cached struct {
	path  string
	bytes int64
	sums  []uint64
}

func describeCopy(path string, data []byte) *cached {
	c := &cached{path: path, bytes: int64(len(data))}
	for part := range slices.Chunk(data, sumBytes) {
		c.sums = append(c.sums, xxh3.Hash(part))
	}
	return c
}

// space is what the file takes of the disk.
func (c *cached) space() int64 { return (c.bytes + 4095) &^ 4095 }

// read fills p from the copy, and reports false if the file is gone or damaged.
func (c *cached) read(p []byte, offset int64) bool {
	end := offset + int64(len(p))
	if end > c.bytes {
		return false
	}
	first := offset / sumBytes
	data := make([]byte, min((end+sumBytes-1)/sumBytes*sumBytes, c.bytes)-first*sumBytes)
	if readFileAt(c.path, data, first*sumBytes) != nil {
		return false
	}
	sums := c.sums[first:]
	for part := range slices.Chunk(data, sumBytes) {
		if xxh3.Hash(part) != sums[0] {
			return false
		}
		sums = sums[1:]
	}
	copy(p, data[offset-first*sumBytes:])
	return true
}

// read fills p from the copy at path, or else from what fetch returns, which becomes the copy.
func (c *cache) read(path string, p []byte, offset int64, fetch func() ([]byte, error)) error {
	var found *cached
	c.mu.Lock()
	if e := c.byPath[path]; e != nil {
		c.order.MoveToFront(e)
		found = e.Value.(*cached)
	}
	c.mu.Unlock()
	if found != nil && found.read(p, offset) {
		return nil
	}
	fetched, err, _ := c.fetches.Do(path, func() (any, error) {
		data, err := fetch()
		if err == nil && c.makeRoom() {
			if os.WriteFile(path, data, 0o600) == nil {
				c.add(describeCopy(path, data))
			} else {
				_ = os.Remove(path) // the read needs no copy
			}
		}
		return data, err
	})
	if err != nil {
		return err
	}
	data := fetched.([]byte)
	if offset+int64(len(p)) > int64(len(data)) {
		return rpc.Errorf(rpc.Damaged, "segment %s is shorter than the volume's index says", filepath.Base(path))
	}
	copy(p, data[offset:])
	return nil
}

// add puts an existing file under the cache's control.
func (c *cache) add(file *cached) {
	if file.bytes == 0 {
		_ = os.Remove(file.path) // as a rule there is none
		return
	}
	c.mu.Lock()
	if e := c.byPath[file.path]; e != nil {
		c.bytes -= c.order.Remove(e).(*cached).space()
	}
	c.byPath[file.path] = c.order.PushFront(file)
	c.bytes += file.space()
	c.mu.Unlock()
	c.makeRoom()
}

// drop removes a copy. The caller holds mu.
func (c *cache) drop(e *list.Element) {
	file := c.order.Remove(e).(*cached)
	delete(c.byPath, file.path)
	c.bytes -= file.space()
	_ = os.Remove(file.path) // or else it goes when its volume is next opened
}

// makeRoom shrinks the cache to its share, and reports whether the disk has more than reservedBytes free.
func (c *cache) makeRoom() bool {
	free, total := c.space()
	c.mu.Lock()
	defer c.mu.Unlock()
	available := int64(free) + c.bytes
	limit := max(min(int64(total/diskShare), available/freeShare), minCacheBytes)
	for limit = min(limit, available-reservedBytes-segmentBytes); c.bytes > max(limit, 0); {
		c.drop(c.order.Back())
	}
	return available-c.bytes >= reservedBytes
}

// forget drops the copies in a directory.
func (c *cache) forget(dir string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for path, e := range c.byPath {
		if filepath.Dir(path) == dir {
			c.drop(e)
		}
	}
}
