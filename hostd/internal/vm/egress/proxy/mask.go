package proxy

import (
	"bytes"
	"net/http"
	"strings"
	"sync"
	"time"
)

const (
	// minMaskedBytes is the length of the shortest value that is masked. A shorter one could be in a reply by chance.
	minMaskedBytes = 12
	// holdTime is how long the end of an unfinished line of a stream waits for what follows it.
	holdTime = 50 * time.Millisecond
)

// maskingWriter replaces secrets in a reply with as many asterisks, for servers that repeat a request's headers.
//
// A value can be split between two writes, so the end of a write is held back. How much is held does not depend on
// whether it matches a value, or the guest could guess a secret byte by byte from where the writes end.
type maskingWriter struct {
	http.ResponseWriter
	values  [][]byte
	longest int

	mu sync.Mutex
	// inBody says that the body is masked. toCome is what is left of it, or negative for a stream.
	inBody bool
	toCome int64
	// window begins with the last bytes of the body so far, of which the last held are not yet written.
	// sent has the same bytes as the server sent them.
	window, sent []byte
	held         int
	// timer runs only while the proxy waits for the server, or a guest could have it end by not reading.
	timer *time.Timer
}

// hide sets the values to mask, and reports whether there are any.
func (w *maskingWriter) hide(values []string) bool {
	for _, v := range values {
		if len(v) >= minMaskedBytes {
			w.values, w.longest = append(w.values, []byte(v)), max(w.longest, len(v))
		}
	}
	return len(w.values) > 0
}

// expect masks a reply's headers, and prepares for its body.
func (w *maskingWriter) expect(res *http.Response) {
	res.Status = "" // a switch of protocols would repeat the server's text
	w.maskHeader(res.Header)
	// gRPC's messages are no lines, so each would be held back.
	w.inBody = len(w.values) > 0 && !strings.HasPrefix(res.Header.Get("Content-Type"), "application/grpc")
	w.toCome = res.ContentLength
}

// mask puts asterisks in text wherever its original has a value. Values can overlap, so text itself is not searched.
func (w *maskingWriter) mask(text, original []byte) []byte {
	for _, v := range w.values {
		for from := 0; ; {
			i := bytes.Index(original[from:], v)
			if i < 0 {
				break
			}
			from += i + copy(text[from+i:], strings.Repeat("*", len(v)))
		}
	}
	return text
}

func (w *maskingWriter) maskHeader(h http.Header) {
	if len(w.values) == 0 {
		return
	}
	for _, values := range h {
		for i, v := range values {
			values[i] = string(w.mask([]byte(v), []byte(v)))
		}
	}
}

// WriteHeader also sees informational replies, which expect does not.
func (w *maskingWriter) WriteHeader(status int) {
	if status < http.StatusOK {
		w.maskHeader(w.Header())
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *maskingWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.inBody {
		return w.ResponseWriter.Write(p)
	}
	defer w.pauseTimer()()
	unwritten := w.held + len(p)
	w.sent = append(w.sent, p...)
	w.window = w.mask(append(w.window, p...), w.sent)
	text := w.window[len(w.window)-unwritten:]
	w.held = 0
	if w.toCome -= int64(len(p)); w.toCome != 0 {
		// A header's value has no line break, so nothing before one can be the start of a secret.
		end := text[max(0, len(text)-w.longest+1):]
		w.held = len(end) - 1 - bytes.LastIndexByte(end, '\n')
	}
	_, err := w.ResponseWriter.Write(text[:len(text)-w.held])
	done := max(0, len(w.window)-w.longest+1)
	w.window, w.sent = append(w.window[:0], w.window[done:]...), append(w.sent[:0], w.sent[done:]...)
	return len(p), err
}

// pauseTimer stops the timer. restart starts it anew, if the end of a stream is held back. The caller holds mu for both.
func (w *maskingWriter) pauseTimer() (restart func()) {
	if w.timer != nil {
		w.timer.Stop()
	}
	return func() {
		switch {
		case w.held == 0 || w.toCome > 0:
		case w.timer == nil:
			w.timer = time.AfterFunc(holdTime, w.release)
		default:
			w.timer.Reset(holdTime)
		}
	}
}

// release writes what is held back.
func (w *maskingWriter) release() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.held > 0 {
		_, _ = w.ResponseWriter.Write(w.window[len(w.window)-w.held:]) // the next write meets an error again
		_ = http.NewResponseController(w.ResponseWriter).Flush()
		w.held = 0
	}
}

// finish follows a reply that came to its end. It masks the trailers.
func (w *maskingWriter) finish() {
	w.release()
	w.maskHeader(w.Header())
}

// stop must come before the handler returns.
func (w *maskingWriter) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.held = 0; w.timer != nil {
		w.timer.Stop()
	}
}

// FlushError is for http.ResponseController.
func (w *maskingWriter) FlushError() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	defer w.pauseTimer()()
	return http.NewResponseController(w.ResponseWriter).Flush()
}

// Unwrap is for http.ResponseController.
func (w *maskingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
