package process

import (
	"sort"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// Bounds on one command's output. Each chunk counts as its length plus chunkOverhead.
const (
	// replayBytes is how much output is kept for streams that connect later.
	replayBytes = 1 << 20
	// windowBytes is how far a command may run ahead of its fastest stream.
	windowBytes = 256 << 10
	// lagBytes is how far any other stream may fall behind before it fails.
	lagBytes = 8 << 20

	chunkBytes    = 64 << 10
	chunkOverhead = 64
)

type kind uint8

const (
	stdout kind = iota
	stderr
	terminal
)

type chunk struct {
	kind   kind
	offset int64
	at     int64  // in Unix nanoseconds, and only in a log
	data   []byte // only ever appended to, so a reader may hold a part without the lock
}

func (c chunk) end() int64 { return c.offset + int64(len(c.data)) }

// output holds the recent output of a command for any number of readers. The fastest reader paces
// the command, so a lone reader gets every byte, and a stalled one holds up no other.
type output struct {
	mu      sync.Mutex
	room    sync.Cond // signalled when a reader advances or leaves
	chunks  []chunk
	head    int64 // the offset after the last byte
	sent    int64 // the furthest that any reader has got
	keep    int64
	closed  bool
	timed   bool // each write keeps its time
	unpaced bool // no write waits for a reader
	readers []*reader
}

// reader is one stream's place in the output.
type reader struct {
	output *output
	offset int64
	wake   chan struct{}
	// passive says that no write waits for this reader.
	passive bool
}

func newOutput() *output {
	o := &output{keep: replayBytes}
	o.room.L = &o.mu
	return o
}

// newLog returns the output of an entrypoint, which keeps more, and with its times.
func newLog() *output {
	o := newOutput()
	o.keep, o.timed = lagBytes, true
	return o
}

// write copies data. It blocks while every reader is a full window behind.
func (o *output) write(k kind, data []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for o.full() {
		o.room.Wait()
	}
	if o.timed {
		o.chunks = append(o.chunks, chunk{k, o.head, time.Now().UnixNano(), append([]byte(nil), data...)})
	} else if n := len(o.chunks) - 1; n >= 0 && o.chunks[n].kind == k && len(o.chunks[n].data)+len(data) <= chunkBytes {
		o.chunks[n].data = append(o.chunks[n].data, data...)
	} else {
		o.chunks = append(o.chunks, chunk{k, o.head, 0, append([]byte(nil), data...)})
	}
	o.head += int64(len(data))
	o.trim()
	o.wakeReaders()
}

func (o *output) close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.closed = true
	o.wakeReaders()
}

func (o *output) size() int64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.head
}

func (o *output) setPaced(paced bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.unpaced = !paced
	o.room.Broadcast()
}

// wake wakes the readers, though there is no new output.
func (o *output) wake() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.wakeReaders()
}

// forget drops the output that no present reader needs.
func (o *output) forget() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.keep = 0
	o.trim()
}

// kept returns the size of the output held for later readers.
func (o *output) kept() int64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	return min(o.weight(0), o.keep)
}

// unsent, as an offset, means the oldest kept output that no reader has had.
const unsent = -1

func (o *output) attach(offset int64) (*reader, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if offset == unsent {
		offset = max(o.sent, o.tail())
	}
	return o.addReader(offset, false)
}

// attachLog is attach for the fields of an envd.FollowRequest.
func (o *output) attachLog(from int64, paced bool) (*reader, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	switch from {
	case envd.FromNow:
		from = o.head
	case 0:
		from = o.tail()
	}
	return o.addReader(from, !paced)
}

func (o *output) addReader(offset int64, passive bool) (*reader, error) {
	if offset < o.tail() || offset > o.head {
		return nil, envd.Errorf(envd.OutOfRange, "cannot resume the output at byte %d: bytes %d to %d are kept", offset, o.tail(), o.head)
	}
	r := &reader{output: o, offset: offset, wake: make(chan struct{}, 1), passive: passive}
	o.readers = append(o.readers, r)
	o.room.Broadcast()
	return r, nil
}

func (o *output) tail() int64 {
	if len(o.chunks) == 0 {
		return o.head
	}
	return o.chunks[0].offset
}

// index returns the place of the first chunk that ends after offset.
func (o *output) index(offset int64) int {
	return sort.Search(len(o.chunks), func(i int) bool { return o.chunks[i].end() > offset })
}

// weight returns the memory taken by the chunks from index i on.
func (o *output) weight(i int) int64 {
	if i == len(o.chunks) {
		return 0
	}
	return o.head - o.chunks[i].offset + int64(len(o.chunks)-i)*chunkOverhead
}

func (o *output) full() bool {
	waiting := false
	for _, r := range o.readers {
		if r.passive || r.offset < o.tail() {
			continue // nothing waits for it, or it has already lost its place
		}
		if o.weight(o.index(r.offset)) < windowBytes {
			return false
		}
		waiting = true
	}
	return waiting && !o.unpaced
}

func (o *output) trim() {
	slowest := o.head
	for _, r := range o.readers {
		if r.offset >= o.tail() {
			slowest = min(slowest, r.offset)
		}
	}
	for len(o.chunks) > 0 && o.weight(1) >= o.keep && (o.chunks[0].end() <= slowest || o.weight(1) >= lagBytes) {
		o.chunks[0] = chunk{}
		o.chunks = o.chunks[1:]
	}
}

func (o *output) wakeReaders() {
	for _, r := range o.readers {
		await.Nudge(r.wake)
	}
}

// peek returns the next output, which is empty if there is none yet, and whether it is the last.
func (r *reader) peek() (next chunk, last bool, err error) {
	o := r.output
	o.mu.Lock()
	defer o.mu.Unlock()
	if r.offset < o.tail() {
		return chunk{}, false, envd.Errorf(envd.DataLoss,
			"this stream fell more than %d MiB behind another stream of the same command", lagBytes>>20)
	}
	i := o.index(r.offset)
	if i == len(o.chunks) {
		return chunk{}, o.closed, nil
	}
	c := o.chunks[i]
	return chunk{c.kind, r.offset, c.at, c.data[r.offset-c.offset:]}, o.closed && c.end() == o.head, nil
}

// advance records that n more bytes were sent.
func (r *reader) advance(n int) {
	o := r.output
	o.mu.Lock()
	defer o.mu.Unlock()
	r.offset += int64(n)
	o.sent = max(o.sent, r.offset)
	o.room.Broadcast()
}

func (r *reader) detach() {
	o := r.output
	o.mu.Lock()
	defer o.mu.Unlock()
	for i, other := range o.readers {
		if other == r {
			o.readers = append(o.readers[:i], o.readers[i+1:]...)
			break
		}
	}
	o.trim()
	o.room.Broadcast()
}
