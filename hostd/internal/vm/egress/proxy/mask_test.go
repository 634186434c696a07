package proxy

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestAValueThatOverlapsAnotherDoesNotKeepItFromBeingMasked(t *testing.T) {
	const front = "the front of "
	body := "<" + front + value + ">"
	want := "<" + strings.Repeat("*", len(body)-2) + ">"
	for cut := range len(body) {
		out := httptest.NewRecorder()
		w := &maskingWriter{ResponseWriter: out}
		w.hide([]string{front + value[:3], value})
		res := &http.Response{ContentLength: int64(len(body)), Header: http.Header{"Echo": {body}}}
		w.expect(res)
		_, _ = io.WriteString(w, body[:cut])
		_, _ = io.WriteString(w, body[cut:])
		if out.Body.String() != want || res.Header.Get("Echo") != want {
			t.Fatalf("cut at %d: got %q and %v", cut, out.Body, res.Header)
		}
	}
}

// slowGuest calls wait wherever a guest that does not read would hold the proxy up.
type slowGuest struct {
	http.ResponseWriter
	wait func()
}

func (g slowGuest) Write(p []byte) (int, error) { g.wait(); return len(p), nil }
func (g slowGuest) Flush()                      { g.wait() }

func TestWaitingForTheGuestDoesNotCountAsAPauseOfTheServer(t *testing.T) {
	w := &maskingWriter{}
	w.ResponseWriter = slowGuest{httptest.NewRecorder(), func() {
		if w.timer != nil && w.timer.Stop() {
			t.Error("the time for which the start of a value is held runs while the guest does not read")
		}
	}}
	defer w.stop()
	w.hide([]string{value})
	w.expect(&http.Response{ContentLength: -1})
	_, _ = io.WriteString(w, value[:20])
	_ = w.FlushError()
	_, _ = io.WriteString(w, value[20:])
}
