package relay

import (
	"sync"
)

// Buffers is an httputil.BufferPool that spares each request the allocation of a buffer.
type Buffers struct{}

const bufferBytes = 32 << 10

type buffer = [bufferBytes]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// Get returns a buffer.
func (Buffers) Get() []byte { return buffers.Get().(*buffer)[:] }

// Put takes back a buffer from Get.
func (Buffers) Put(b []byte) { buffers.Put((*buffer)(b)) }

// kept holds the first bytes of a body, for another attempt. It lies in pooled buffers, since a slice that grew to the same size
// would be copied over and over, and leave five times that size to the collector.
type kept struct {
	buffers []*buffer
	size    int
}

func (k *kept) add(p []byte) {
	for len(p) > 0 {
		if k.size == len(k.buffers)*bufferBytes {
			k.buffers = append(k.buffers, buffers.Get().(*buffer))
		}
		n := copy(k.buffers[len(k.buffers)-1][k.size%bufferBytes:], p)
		k.size, p = k.size+n, p[n:]
	}
}

// readAt copies some of the bytes from offset on, which must be below the size.
func (k *kept) readAt(p []byte, offset int) int {
	return copy(p[:min(len(p), k.size-offset)], k.buffers[offset/bufferBytes][offset%bufferBytes:])
}

func (k *kept) drop() {
	for _, b := range k.buffers {
		buffers.Put(b)
	}
	*k = kept{}
}
