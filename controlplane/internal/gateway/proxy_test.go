package gateway

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/relay"
)

// maxReplayBytes is the most of a body that can follow a sandbox to its next VM.
const maxReplayBytes = 1 << 20

// echo returns each piece of the request's body as it arrives.
func echo(w http.ResponseWriter, r *http.Request) {
	relay.Accept(w, r)
	c := http.NewResponseController(w)
	_ = c.EnableFullDuplex()
	_ = c.Flush()
	buffer := make([]byte, 32<<10)
	for {
		n, err := r.Body.Read(buffer)
		_, _ = w.Write(buffer[:n])
		_ = c.Flush()
		if err != nil {
			return
		}
	}
}

// moved refuses epoch 1 after reading some of the body, and echoes at later ones.
func moved(after int64) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get(hostrpc.HeaderEpoch) != "1" {
			echo(w, r)
			return
		}
		_ = http.NewResponseController(w).EnableFullDuplex()
		_, _ = io.CopyN(io.Discard, r.Body, after)
		w.Header().Set("Connection", "close")
		hostRefuses(w, hostrpc.RefusalNoVM)
	}
}

func nextEpoch(opts RouteOptions) (uint64, error) { return opts.Refused + 1, nil }

func expect(t *testing.T, r io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(r, got); err != nil || string(got) != want {
		t.Fatalf("read %q, %v; want %q", got, err, want)
	}
}

func converse(t *testing.T, w io.Writer, r io.Reader) {
	t.Helper()
	for _, word := range []string{"one", "two", "three"} {
		if _, err := io.WriteString(w, word); err != nil {
			t.Fatal(err)
		}
		expect(t, r, word)
	}
}

// openStream starts a request whose body has begun and stays open.
func (f *fixture) openStream() (*io.PipeWriter, *http.Response) {
	body, w := io.Pipe()
	f.t.Cleanup(func() { _ = w.Close() })
	return w, f.do("POST /stream", io.MultiReader(strings.NewReader("first"), body), asOwner()...)
}

func TestStreamsFlowBothWaysAtOnce(t *testing.T) {
	w, res := start(t, echo).openStream()
	expect(t, res.Body, "first")
	converse(t, w, res.Body)
	_ = w.Close()
	if rest := text(t, res); rest != "" {
		t.Errorf("the stream ended with %q", rest)
	}
}

func TestBrokenStreamAbortsTheClientEvenWhileItSends(t *testing.T) {
	die := make(chan struct{})
	_, res := start(t, func(w http.ResponseWriter, _ *http.Request) {
		c := http.NewResponseController(w)
		_ = c.EnableFullDuplex()
		_, _ = io.WriteString(w, "partial")
		_ = c.Flush()
		<-die
		_ = c.SetReadDeadline(time.Now())
		panic(http.ErrAbortHandler)
	}).openStream()
	expect(t, res.Body, "partial")
	close(die)
	if _, err := io.ReadAll(res.Body); err == nil || strings.Contains(err.Error(), "Timeout") {
		t.Errorf("the stream ended with %v, want a cut connection", err)
	}
}

func TestClientThatLeavesEndsTheGuestsRequest(t *testing.T) {
	ended := make(chan struct{})
	f := start(t, func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
		close(ended)
	})
	_ = f.do("GET /watch", nil, asOwner()...).Body.Close()
	<-ended
}

func TestUpgradedConnectionCarriesBytesBothWays(t *testing.T) {
	f := start(t, func(w http.ResponseWriter, r *http.Request) {
		conn, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: "+r.Header.Get("Upgrade")+"\r\n\r\n")
		_, _ = io.Copy(conn, buffered.Reader)
	})
	f.front.Client().Timeout = 0 // which would hide the body's Write
	res := f.do("GET /", nil, to("open", "80", "Connection", "Upgrade", "Upgrade", "websocket")...)
	if res.StatusCode != http.StatusSwitchingProtocols {
		t.Fatalf("status %d, want 101", res.StatusCode)
	}
	converse(t, res.Body.(io.Writer), res.Body)
}

func TestConnectionsAreReused(t *testing.T) {
	f := start(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = io.WriteString(w, r.RemoteAddr)
	})
	const requests = 20
	peers := map[string]bool{}
	for range requests {
		res := f.do("POST /call", io.MultiReader(strings.NewReader("{}")), asOwner()...)
		if res.Close {
			t.Fatal("the gateway closed the client's connection")
		}
		peers[text(t, res)] = true
	}
	if len(peers) > requests/2 {
		t.Errorf("%d requests used %d connections to the host", requests, len(peers))
	}
}

func TestRequestFollowsASandboxToItsNextVM(t *testing.T) {
	f := start(t, moved(maxReplayBytes))
	f.routeWith(nextEpoch)
	for _, size := range []int{0, 1, 100_000, maxReplayBytes} {
		body := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(body)
		if got := text(t, f.do("POST /files", bytes.NewReader(body), asOwner()...)); got != string(body) {
			t.Errorf("of %d bytes, %d arrived or they differ: %.100q", size, len(got), got)
		}
		if got, want := f.takeRouted(), []RouteOptions{{Wake: true}, {Wake: true, Refused: 1}}; !slices.Equal(got, want) {
			t.Errorf("routed with %v, want %v", got, want)
		}
	}
}

func TestOpenStreamFollowsASandboxWithoutLosingBytes(t *testing.T) {
	f := start(t, moved(int64(len("first"))))
	f.routeWith(nextEpoch)
	w, res := f.openStream()
	expect(t, res.Body, "first")
	converse(t, w, res.Body)
}

func TestBodyTooLongToReplayIsRefusedRatherThanCut(t *testing.T) {
	f := start(t, moved(maxReplayBytes+1))
	f.routeWith(nextEpoch)
	got := decode[refusal](t, f.do("POST /files", bytes.NewReader(make([]byte, maxReplayBytes+1)), asOwner()...))
	if got.Code != http.StatusServiceUnavailable || !strings.Contains(got.Message, "send it again") {
		t.Errorf("got %+v", got)
	}
}

func TestAHostOfTheFirstReleaseIsNotAskedBeforeALongBody(t *testing.T) {
	f := start(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Header.Get(hostrpc.HeaderEpoch) == "1":
			moved(0)(w, r)
		case r.Header.Get("Expect") != "":
			w.WriteHeader(http.StatusExpectationFailed)
		default:
			echo(w, r)
		}
	})
	f.firstRelease = 2
	f.routeWith(nextEpoch)
	body := strings.Repeat("x", 2*maxReplayBytes)
	if res := f.do("POST /files", strings.NewReader(body), to("open", "80")...); text(t, res) != body {
		t.Errorf("the body did not arrive, and the status is %d", res.StatusCode)
	}
}

func TestReroutingIsBounded(t *testing.T) {
	f := start(t, func(w http.ResponseWriter, _ *http.Request) { hostRefuses(w, hostrpc.RefusalNoVM) })
	f.routeWith(nextEpoch)
	if got := f.do("GET /health", nil, asOwner()...).StatusCode; got != http.StatusServiceUnavailable {
		t.Errorf("status %d, want 503", got)
	}
}

func TestRefusalReachesAClientThatIsStillSending(t *testing.T) {
	f := start(t, moved(0))
	f.routeWith(func(opts RouteOptions) (uint64, error) {
		if opts.Refused != 0 {
			return 0, &NotRunningError{}
		}
		return 1, nil
	})
	_, res := f.openStream()
	if got := decode[refusal](t, res); got.Message != messageNotFound || !res.Close {
		t.Errorf("got %+v, and the connection closes: %t", got, res.Close)
	}
}
