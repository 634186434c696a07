// Package relay holds what the two proxies on a request's way to a guest have in common.
package relay

import (
	"errors"
	"io"
	"net/http"
	"sync"
	"time"
)

// maxReplayBytes is how much of a request's body is remembered for another attempt.
const maxReplayBytes = 1 << 20

var (
	errCannotReplay = errors.New("it moved to another VM after more than 1 MiB of the request was sent; send it again")
	errSuperseded   = errors.New("the attempt to send this body was given up")
)

// Body lets a request's body be sent again without holding any of it back: bytes are passed
// on as they arrive, and the first of them are also kept.
//
// A transport can still be waiting in Read for an attempt that was given up. What that read
// brings is kept for the attempt that replaced it.
type Body struct {
	source io.Reader
	w      http.ResponseWriter
	http1  bool
	// reading is held across a read of source, which can block for long. It is taken before mu.
	reading sync.Mutex

	mu      sync.Mutex
	kept    kept
	lost    bool  // some bytes were not kept, so the body cannot be sent again
	err     error // how source ended
	current *attempt
}

// TakeBody takes a request's body away from net/http, whose server and proxy both wait for a
// client that is still sending before they pass on an early reply or an abort. It returns the
// request without its body, which Attach puts back for each attempt. The Body is nil if there is
// none; its methods allow for that. Call Close before the handler returns.
func TakeBody(w http.ResponseWriter, r *http.Request) (*http.Request, *Body) {
	if r.ContentLength == 0 {
		return r, nil
	}
	b := &Body{source: r.Body, w: w, http1: r.ProtoMajor == 1}
	_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/2 always is
	// A stream may be as slow as it likes, and Close waits for none of it.
	_ = http.NewResponseController(w).SetReadDeadline(time.Time{})
	r = r.WithContext(r.Context())
	r.Body = http.NoBody
	return r, b
}

// Attach makes the whole body that of an outgoing request.
func (b *Body) Attach(out *http.Request) (err error) {
	if b != nil {
		// With GetBody the transport can retry when a pooled connection turns out to be closed.
		out.GetBody = b.open
		out.Body, err = b.open()
	}
	return err
}

// BeforeReply keeps what is left of an unfinished body from being read as the connection's next
// request. Call it before the reply's header is written. No attempt can follow, so nothing more is kept.
func (b *Body) BeforeReply() {
	if b == nil {
		return
	}
	if b.http1 && !b.finished() {
		b.w.Header().Set("Connection", "close")
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.lost = true; b.current != nil && b.current.offset == b.kept.size {
		b.kept.drop()
		b.current.offset = 0
	}
}

// Interrupt makes a read that waits for the client return.
func (b *Body) Interrupt() {
	if b != nil && !b.finished() {
		_ = http.NewResponseController(b.w).SetReadDeadline(time.Now())
	}
}

// open returns a reader of the whole body, and ends the one before it.
func (b *Body) open() (io.ReadCloser, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.lost {
		return nil, errCannotReplay
	}
	b.current = &attempt{body: b}
	return b.current, nil
}

// Close ends all reading of the client's body.
func (b *Body) Close() {
	if b == nil {
		return
	}
	b.Interrupt()
	b.reading.Lock()
	defer b.reading.Unlock()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.current = nil
	b.kept.drop()
}

// finished reports whether the source was read to its end.
func (b *Body) finished() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return errors.Is(b.err, io.EOF)
}

type attempt struct {
	body   *Body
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
		b.kept.add(p[:n])
		return 0, errSuperseded
	case b.lost || b.kept.size+n > maxReplayBytes:
		b.lost, a.offset = true, 0
		b.kept.drop()
	default:
		b.kept.add(p[:n])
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
	if a.offset == b.kept.size {
		return 0, b.err
	}
	n := b.kept.readAt(p, a.offset)
	a.offset += n
	return n, nil
}

// Close leaves the source to the server, which owns it.
func (a *attempt) Close() error { return nil }

// LimitBodyTime gives each request that long to send its body, unless its handler calls TakeBody or
// sets a read deadline of its own. A handler cannot see to that by reading with a deadline, because
// net/http waits for a body that was not read before it sends even a refusal.
func LimitBodyTime(h http.Handler, limit time.Duration) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// HTTP/2 waits for no unread body. HTTP/1 clears the deadline at the body's end.
		if r.ProtoMajor == 1 && r.ContentLength != 0 {
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(limit)) // fails only if the caller has gone
		}
		h.ServeHTTP(w, r)
	})
}
