package gateway

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/warren-vm/warren/internal/contract/envd"
)

// This file ends a stream from the guest agent with an error that says why, if its sandbox stops under it.

const (
	// frameHeaderBytes is a byte of flags, and the length of the payload in four.
	frameHeaderBytes = 5
	// maxHeldBytes bounds a frame that is held back until it is whole. The agent's are below 100 KiB.
	maxHeldBytes = 1 << 20
	// overCheck is how often a stream looks whether its VM is still wanted.
	overCheck = 2 * time.Second
)

// isAgentStream reports whether a reply is a Connect stream from the guest agent.
func (e *exchange) isAgentStream(res *http.Response) bool {
	return e.to.agent() && res.StatusCode == http.StatusOK && res.ContentLength < 0 && res.Header.Get("Content-Type") == envd.ContentTypeStream
}

// explainBreak says why a call to the agent broke off. It returns "" if the sandbox has not stopped, or
// if the caller may not know the reason.
func (e *exchange) explainBreak(ctx context.Context) string {
	if !e.to.agent() || !e.to.owner || ctx.Err() != nil {
		return ""
	}
	reason := e.directory.WhyStopped(ctx, e.to.sandbox, e.route)
	if reason == "" {
		return ""
	}
	// The first words are those of E2B's service. They make an SDK check the sandbox's health.
	return fmt.Sprintf("the connection to sandbox %s ended before the stream completed: %s", e.to.sandbox, reason)
}

// lastFrame returns the last frame for a stream that broke. It returns nil if the stream's command
// lives on, because clients connect to a command again only after a cut connection.
func (e *exchange) lastFrame(ctx context.Context) []byte {
	message := e.explainBreak(ctx)
	if e.commandLives = message == ""; e.commandLives {
		return nil
	}
	payload, _ := json.Marshal(envd.Trailer{Error: &envd.Error{Code: envd.Unavailable, Message: message}}) // strings always encode
	return envd.AppendFrame(nil, envd.FlagEnd, payload)
}

// resetConnection cuts an HTTP/1.1 connection with a TCP reset. E2B's Python SDK takes that for a fault
// of the network, as it does the reset of an HTTP/2 stream. It takes an ordinary close for a timeout.
func resetConnection(w http.ResponseWriter) {
	conn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return // it is HTTP/2
	}
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0) // the close still cuts the stream
	}
	_ = conn.Close()
}

// cancelWhenOver ends a stream whose host has gone silent without closing it. The first check that
// finds the run over only notes it, so that a host that works can still deliver the last output.
func cancelWhenOver(ctx context.Context, cancel func(), over func() bool, noted bool) {
	time.AfterFunc(overCheck, func() {
		if noted {
			cancel()
		} else if ctx.Err() == nil {
			cancelWhenOver(ctx, cancel, over, over())
		}
	})
}

// wholeFrames passes on a stream one whole frame at a time, so that a last frame can follow wherever
// the source breaks. It reads only the frames' headers.
type wholeFrames struct {
	io.ReadCloser
	// lastFrame is called if the source ends without one. If it returns nil, the stream breaks off too.
	lastFrame func() []byte

	// held has been read and not passed on. Its first ready bytes may be.
	held  bytes.Buffer
	ready int
	// unframed says that all further bytes pass as they are: the last frame has come, or one that is too large to hold.
	unframed bool
	err      error
}

func (f *wholeFrames) Read(p []byte) (int, error) {
	for f.ready == 0 {
		if f.err != nil {
			f.finish()
			break
		}
		var n int
		n, f.err = f.ReadCloser.Read(p)
		if f.held.Len() > 0 {
			f.held.Write(p[:n])
			f.ready = f.whole(f.held.Bytes())
			continue
		}
		whole := f.whole(p[:n])
		if f.held.Write(p[whole:n]); whole > 0 || len(p) == 0 {
			return whole, nil
		}
	}
	if f.ready == 0 {
		return 0, f.err
	}
	n := copy(p, f.held.Next(min(f.ready, len(p))))
	f.ready -= n
	return n, nil
}

// whole returns how many bytes at the start of data can be passed on.
func (f *wholeFrames) whole(data []byte) (n int) {
	for !f.unframed {
		rest := data[n:]
		if len(rest) < frameHeaderBytes {
			return n
		}
		size := frameHeaderBytes + int64(binary.BigEndian.Uint32(rest[1:]))
		if size <= maxHeldBytes && size > int64(len(rest)) {
			return n
		}
		if f.unframed = size > maxHeldBytes || rest[0]&envd.FlagEnd != 0; !f.unframed {
			n += int(size)
		}
	}
	return len(data)
}

// finish replaces what has come of a broken frame with the last frame.
func (f *wholeFrames) finish() {
	if f.unframed {
		return
	}
	f.unframed = true
	if last := f.lastFrame(); last != nil {
		f.held, f.ready, f.err = *bytes.NewBuffer(last), len(last), io.EOF
	} else if f.held.Len() > 0 && f.err == io.EOF { //nolint:errorlint // a reader returns io.EOF itself
		f.err = io.ErrUnexpectedEOF
	}
}
