package gateway

import (
	"errors"
	"io"
	"sync"
)

// maxReplayBytes is how much of a request's body is remembered for another attempt.
const maxReplayBytes = 1 << 20

var (
	errCannotReplay = errors.New("it moved to another VM after more than 1 MiB of the request was sent; send it again")
	errSuperseded   = errors.New("the attempt to send this body was given up")
)

// replayBody lets a request's body be sent again without holding any of it back: bytes are passed
// on as they arrive, and the first of them are also kept.
//
// A transport can still be waiting in Read for an attempt that was given up. What that read
// brings is kept for the attempt that replaced it.
type replayBody struct {
	source io.Reader
	// reading is held across a read of source, which can block for long. It is taken before mu.
	reading sync.Mutex

	mu      sync.Mutex
	kept    []byte
	lost    bool  // bytes were passed on and not kept
	err     error // how source ended
	current *attempt
}

func newReplayBody(source io.Reader) *replayBody { return &replayBody{source: source} }

// open returns a reader of the whole body, and ends the one before it.
func (b *replayBody) open() (io.ReadCloser, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.lost {
		return nil, errCannotReplay
	}
	b.current = &attempt{body: b}
	return b.current, nil
}

// abandon ends all reading of the source. If that is unfinished, it calls interrupt, which must
// make a blocked read return.
func (b *replayBody) abandon(interrupt func()) {
	if !b.finished() {
		interrupt()
	}
	b.reading.Lock()
	defer b.reading.Unlock()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.current = nil
}

// finished reports whether the source was read to its end.
func (b *replayBody) finished() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return errors.Is(b.err, io.EOF)
}

type attempt struct {
	body   *replayBody
	offset int // in body.kept
}

func (a *attempt) Read(p []byte) (int, error) {
	b := a.body
	if n, err := a.readKept(p); n > 0 || err != nil {
		return n, err
	}
	b.reading.Lock()
	defer b.reading.Unlock()
	if n, err := a.readKept(p); n > 0 || err != nil {
		return n, err
	}
	n, err := b.source.Read(p)

	b.mu.Lock()
	defer b.mu.Unlock()
	b.err = err
	switch {
	case b.current != a:
		b.kept = append(b.kept, p[:n]...)
		return 0, errSuperseded
	case b.lost || len(b.kept)+n > maxReplayBytes:
		b.lost, b.kept, a.offset = true, nil, 0
	default:
		b.kept = append(b.kept, p[:n]...)
		a.offset += n
	}
	return n, err
}

// readKept returns 0 and nil if the next bytes must come from the source.
func (a *attempt) readKept(p []byte) (int, error) {
	b := a.body
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.current != a {
		return 0, errSuperseded
	}
	if a.offset == len(b.kept) {
		return 0, b.err
	}
	n := copy(p, b.kept[a.offset:])
	a.offset += n
	return n, nil
}

// Close leaves the source to the server, which owns it.
func (a *attempt) Close() error { return nil }
