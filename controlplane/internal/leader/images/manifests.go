package images

import "sync"

const (
	// maxManifestBytes bounds the memory of a manifestCache.
	maxManifestBytes = 128 << 20
	// manifestOverhead stands for the bytes that the map itself spends on an entry.
	manifestOverhead = 128
)

// manifestCache remembers the indexes and the manifest that each reference last named, so that no host
// has to download them again while a tag has not moved. Teams share it: a host uses a document only
// after the registry has shown the team's own login that digest. The zero value is empty.
type manifestCache struct {
	mu    sync.Mutex
	byRef map[string][][]byte
	bytes int
}

func (c *manifestCache) get(ref string) [][]byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byRef[ref]
}

// put replaces a reference's documents. A full cache forgets references at random, which keeps
// some of them useful to a job that goes round more images than fit.
func (c *manifestCache) put(ref string, documents [][]byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.remove(ref); len(documents) == 0 {
		return
	}
	size := entryBytes(ref, documents)
	for other := range c.byRef {
		if c.bytes+size <= maxManifestBytes {
			break
		}
		c.remove(other)
	}
	if c.byRef == nil {
		c.byRef = map[string][][]byte{}
	}
	c.byRef[ref], c.bytes = documents, c.bytes+size
}

func (c *manifestCache) remove(ref string) {
	if documents, ok := c.byRef[ref]; ok {
		c.bytes -= entryBytes(ref, documents)
		delete(c.byRef, ref)
	}
}

func entryBytes(ref string, documents [][]byte) int {
	size := manifestOverhead + len(ref)
	for _, d := range documents {
		size += len(d)
	}
	return size
}
