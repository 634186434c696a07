package proxy

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/testkit/ensure"
)

// longBody has no size that a buffer or a record has.
func longBody() []byte {
	body := make([]byte, 3*longTransferBytes+12345)
	rand.Read(body)
	return body
}

// startLongWorld also has a server that speaks only HTTP/1 over TLS, on port 8443.
func startLongWorld(t *testing.T) *guest {
	w := newWorld(t)
	l := tls.NewListener(w.listen(8443), w.certificate.Config())
	go func() { _ = http.Serve(l, w.mux) }()
	return w.start(w.withKey(only(allowed, other)))
}

// longWays are plain HTTP, opened TLS to HTTP/2 and to HTTP/1, and TLS that is not opened.
var longWays = []string{"http://" + allowed, "https://" + allowed, "https://" + allowed + ":8443", "https://" + other + ":8443"}

func TestLongBodiesArriveWholeOnAConnectionThatStaysOpen(t *testing.T) {
	bothProtocols(t, func(t *testing.T, http2 bool) {
		g := startLongWorld(t)
		g.mux.HandleFunc("/back", func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			if r.ContentLength >= 0 {
				w.Header().Set("Content-Length", strconv.Itoa(len(body)))
			}
			_, _ = w.Write(body)
		})
		c := g.client(sharedIP, http2)
		for _, url := range longWays {
			long := longBody()
			copy(long[longTransferBytes-5:], value)
			want := long
			if strings.HasPrefix(url, "https://"+allowed) {
				want = bytes.ReplaceAll(long, []byte(value), bytes.Repeat([]byte("*"), len(value)))
			}
			for _, body := range []io.Reader{bytes.NewReader(long), struct{ io.Reader }{bytes.NewReader(long)}} { // with a length, and without
				res, err := c.Post(url+"/back", "", body)
				ensure.NoError(t, err)
				if got, err := io.ReadAll(res.Body); err != nil || !bytes.Equal(got, want) {
					t.Errorf("%s: got %d bytes (%v), which are not the %d that were sent", url, len(got), err, len(want))
				}
				wantPrefix(t, fetch(c, url), "200") // too short to wake a reader that waits for more of the transfer
			}
		}
	})
}

func TestALongReplyDoesNotWaitForItsRestAndItsBreakIsAnError(t *testing.T) {
	g := startLongWorld(t)
	long, proceed := append(longBody(), '\n'), make(chan struct{})
	g.mux.HandleFunc("/half", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Length", strconv.Itoa(2*len(long)))
		_, _ = w.Write(long)
		_ = http.NewResponseController(w).Flush()
		select {
		case <-proceed:
		case <-r.Context().Done():
		}
		panic(http.ErrAbortHandler)
	})
	for _, url := range longWays {
		res, err := g.client(sharedIP, false).Get(url + "/half")
		ensure.NoError(t, err)
		ensure.NoError(t, ensure.ErrorOf(io.ReadFull(res.Body, make([]byte, len(long)))))
		proceed <- struct{}{}
		if _, err := io.ReadAll(res.Body); err == nil {
			t.Errorf("%s: half a reply passed for all of it", url)
		}
	}
}

func TestASingleByteWakesTheReaderOfALongTransfer(t *testing.T) {
	l := listen(t)
	sender := ensure.Value(net.Dial("tcp4", l.Addr().String()))
	defer sender.Close()
	receiver := ensure.Value(l.AcceptTCP())
	defer receiver.Close()
	w := newWakeups(receiver)
	w.count(longTransferBytes)
	sent := false
	_ = receiver.SetReadDeadline(time.Now().Add(patience))
	ensure.NoError(t, w.raw.Read(func(uintptr) bool {
		if !sent { // only now, so that the reader must wait for it
			sent = ensure.Value(sender.Write([]byte{1})) == 1
			return false
		}
		return true
	}))
}
