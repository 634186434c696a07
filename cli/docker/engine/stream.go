package engine

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/moby/moby/api/pkg/stdcopy"
	"github.com/moby/moby/api/types"
)

// lingerTimeout is how long a client gets to close its side after the output has ended.
const lingerTimeout = 5 * time.Second

// Output writes a process's two streams to one connection, each write as one frame. With a terminal
// there are no frames. The writers are safe for concurrent use.
type Output struct {
	Stdout, Stderr io.Writer

	failures io.Writer
}

func newOutput(w io.Writer, tty bool) Output {
	if tty {
		return Output{w, w, w}
	}
	mu := new(sync.Mutex)
	return Output{&frameWriter{mu, w, stdcopy.Stdout}, &frameWriter{mu, w, stdcopy.Stderr}, &frameWriter{mu, w, stdcopy.Systemerr}}
}

// Fail ends the output with an error of the endpoint's own, which Docker's CLI prints as such.
func (o Output) Fail(err error) { _, _ = fmt.Fprintf(o.failures, "%v\r\n", err) }

type frameWriter struct {
	mu     *sync.Mutex
	w      io.Writer
	stream stdcopy.StdType
}

func (f *frameWriter) Write(p []byte) (int, error) {
	if len(p) == 0 { // docker-py takes an empty frame for the end
		return 0, nil
	}
	frame := append(make([]byte, 0, 8+len(p)), byte(f.stream), 0, 0, 0)
	frame = append(binary.BigEndian.AppendUint32(frame, uint32(len(p))), p...)
	f.mu.Lock()
	defer f.mu.Unlock()
	if _, err := f.w.Write(frame); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (r *Request) streamType(tty bool) string {
	if !tty && r.AtLeast(42) {
		return types.MediaTypeMultiplexedStream
	}
	return types.MediaTypeRawStream
}

// Begin sends a 200 at once, and returns a writer for the body that holds nothing back.
func (r *Request) Begin(contentType string) io.Writer {
	r.W.Header().Set("Content-Type", contentType)
	w := flushWriter{r.W}
	_, _ = w.Write(nil) // a later write reports a client that has gone
	return w
}

// BeginOutput begins a reply whose body is a process's output, as that of logs is.
func (r *Request) BeginOutput(tty bool) Output { return newOutput(r.Begin(r.streamType(tty)), tty) }

type flushWriter struct{ w http.ResponseWriter }

func (f flushWriter) Write(p []byte) (int, error) {
	n, err := f.w.Write(p)
	if err != nil {
		return n, err
	}
	return n, http.NewResponseController(f.w).Flush()
}

// Conn is a client's connection, taken over for a process's input and output.
type Conn struct {
	Output
	// Stdin ends when the client closes its side for writing. The client may still be reading then.
	Stdin io.Reader

	conn net.Conn
}

// Hijack answers an attach or the start of an exec, whose body must have been read. The request's
// context no longer says whether the client is there: only a write that fails does.
func (r *Request) Hijack(tty bool) (*Conn, error) {
	conn, buffered, err := http.NewResponseController(r.W).Hijack()
	if err != nil {
		return nil, fmt.Errorf("take over the connection: %w", err)
	}
	head := "HTTP/1.1 200 OK\r\nContent-Type: " + types.MediaTypeRawStream + "\r\n\r\n"
	if r.Header.Get("Upgrade") != "" {
		head = "HTTP/1.1 101 UPGRADED\r\nContent-Type: " + r.streamType(tty) + "\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n"
	}
	_, _ = io.WriteString(conn, head) // a later write reports a client that has gone
	stdin := io.MultiReader(io.LimitReader(buffered.Reader, int64(buffered.Reader.Buffered())), conn)
	return &Conn{Output: newOutput(&afterHeader{conn: conn}, tty), Stdin: stdin, conn: conn}, nil
}

// Close ends the output, and then any read of Stdin.
func (c *Conn) Close() {
	// Closing a socket that has unread input resets it, and the client would lose the end of the output.
	if half, ok := c.conn.(interface{ CloseWrite() error }); ok && half.CloseWrite() == nil {
		_ = c.conn.SetReadDeadline(time.Now().Add(lingerTimeout))
		_, _ = io.Copy(io.Discard, c.conn)
	}
	_ = c.conn.Close()
}

// afterHeader holds the first write back until the client has read the reply's header. docker-py
// reads the header through a buffer and the output from the bare socket, so it loses whatever
// arrives together with the header.
type afterHeader struct {
	conn net.Conn
	once sync.Once
}

func (a *afterHeader) Write(p []byte) (int, error) {
	a.once.Do(func() { awaitRead(a.conn) })
	return a.conn.Write(p)
}
