package relay

import "sync"

// Buffers is an httputil.BufferPool that spares each request the allocation of a buffer.
type Buffers struct{}

const bufferBytes = 32 << 10

type buffer = [bufferBytes]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// Get returns a buffer.
func (Buffers) Get() []byte { return buffers.Get().(*buffer)[:] }

// Put takes back a buffer from Get.
func (Buffers) Put(b []byte) { buffers.Put((*buffer)(b)) }
