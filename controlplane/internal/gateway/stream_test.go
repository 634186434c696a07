package gateway

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/relay"
)

func frame(flags byte, size int) []byte {
	return envd.AppendFrame(nil, flags, bytes.Repeat([]byte{'x'}, size))
}

func TestALastFrameFollowsWholeFramesWhereverAStreamBreaks(t *testing.T) {
	frames, last := [][]byte{frame(0, 3), frame(0, 0), frame(0, 700), frame(envd.FlagEnd, 2)}, frame(envd.FlagEnd, 9)
	all := slices.Concat(frames...)
	for cut := range len(all) + 1 {
		var want []byte
		for _, f := range frames {
			if len(want)+len(f) > cut {
				want = append(want, last...)
				break
			}
			want = append(want, f...)
		}
		for _, pieces := range []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.HalfReader, iotest.DataErrReader} {
			var source io.Reader = bytes.NewReader(all[:cut])
			if cut < len(all) && cut%2 == 0 {
				source = io.MultiReader(source, iotest.ErrReader(io.ErrUnexpectedEOF))
			}
			got, err := io.ReadAll(&wholeFrames{ReadCloser: io.NopCloser(pieces(source)), lastFrame: func() []byte { return last }})
			if err != nil || !bytes.Equal(got, want) {
				t.Fatalf("cut at %d: got %q and %v, want %q", cut, got, err, want)
			}
		}
	}
}

func TestAFrameTooLargeToHoldPassesAsItComes(t *testing.T) {
	begun := frame(0, maxHeldBytes)[:100]
	source := io.MultiReader(bytes.NewReader(begun), iotest.ErrReader(io.ErrClosedPipe))
	got, err := io.ReadAll(&wholeFrames{ReadCloser: io.NopCloser(source), lastFrame: func() []byte { return frame(envd.FlagEnd, 2) }})
	if !errors.Is(err, io.ErrClosedPipe) || !bytes.Equal(got, begun) {
		t.Errorf("got %q and %v", got, err)
	}
}

func TestOnlyTheAgentsStreamOfAStoppedSandboxGetsALastFrame(t *testing.T) {
	die := make(chan struct{}, 1)
	f := start(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", envd.ContentTypeStream)
		_, _ = w.Write(slices.Concat(frame(0, 3), frame(0, 50)[:20]))
		_ = http.NewResponseController(w).Flush()
		<-die
		panic(http.ErrAbortHandler)
	})
	broken := func(headers []string) ([]byte, error) {
		res := f.do("POST /", nil, headers...)
		die <- struct{}{}
		return io.ReadAll(res.Body)
	}
	if _, err := broken(asOwner()); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the stream of a sandbox that runs ended with %v, want a reset", err)
	}
	f.mu.Lock()
	f.stopped = "it was paused"
	f.mu.Unlock()
	const trailer = `{"error":{"code":"unavailable","message":"the connection to sandbox open ended before the stream completed: it was paused"}}`
	want := envd.AppendFrame(frame(0, 3), envd.FlagEnd, []byte(trailer))
	if got, err := broken(asOwner()); err != nil || !bytes.Equal(got, want) {
		t.Errorf("got %q and %v, want %q", got, err, want)
	}
	if got, err := broken(to("open", "80")); err == nil || strings.Contains(string(got), "paused") {
		t.Errorf("the stream of a user's own server ended with %q and %v", got, err)
	}
}

func TestACallThatBreaksBeforeItsReplyGetsTheReasonToo(t *testing.T) {
	f := start(t, func(w http.ResponseWriter, _ *http.Request) { hostRefuses(w, hostrpc.RefusalBroken) })
	f.mu.Lock()
	f.stopped = "kernel panic"
	f.mu.Unlock()
	if got := decode[refusal](t, f.do("POST /", nil, asOwner()...)); got.Code != http.StatusBadGateway || !strings.HasSuffix(got.Message, ": kernel panic") {
		t.Errorf("the owner got %+v", got)
	}
	if got := text(t, f.do("GET /health", nil, to("open", "49983")...)); strings.Contains(got, "kernel panic") {
		t.Errorf("a caller without the token got %s", got)
	}
}

// BenchmarkWholeFrames measures what holding frames back costs, for the largest that the agent sends.
func BenchmarkWholeFrames(b *testing.B) {
	stream, buffer := append(bytes.Repeat(frame(0, 88<<10), 100), frame(envd.FlagEnd, 2)...), relay.Buffers{}.Get()
	b.SetBytes(int64(len(stream)))
	for b.Loop() {
		if _, err := io.CopyBuffer(struct{ io.Writer }{io.Discard}, &wholeFrames{ReadCloser: io.NopCloser(bytes.NewReader(stream))}, buffer); err != nil {
			b.Fatal(err)
		}
	}
}
