// Package volumelink is hostd's end of a guest's mount of a persistent volume. A link serves one
// volume, which the host chose: no message from the guest can name another.
package volumelink

import (
	"bufio"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/internal/await"
)

const (
	// maxInFlight bounds the goroutines and buffers that one mount can take of the host.
	maxInFlight = 16
	// sendTimeout drops a guest that has stopped reading.
	sendTimeout = time.Minute
	// signalTimeout keeps a guest that reads slowly from holding up its own capture.
	signalTimeout = 10 * time.Second
)

// Config describes a link.
type Config struct {
	// Session names this mount in this run of the sandbox, and is unique.
	Session string
	Dial    func(context.Context) (net.Conn, error)
	// Call carries out a request, and is safe for concurrent use.
	Call func(context.Context, fileop.Request) fileop.Reply
}

// Link keeps a connection to the guest's mount. It is safe for concurrent use.
type Link struct {
	cfg         Config
	cancel      context.CancelFunc
	ready, done chan struct{}
	readyOnce   sync.Once
	// locking receives when the guest has changed its locks. hasLocks says that it may have some.
	locking  chan struct{}
	hasLocks atomic.Bool

	mu   sync.Mutex
	conn net.Conn
	// hold is the ID of the last Hold. held is closed by its answer, and is nil if none is awaited.
	hold uint64
	held chan struct{}
}

// Open starts a link that lasts until ctx ends, or Close.
func Open(ctx context.Context, cfg Config) *Link {
	l := &Link{cfg: cfg, ready: make(chan struct{}), done: make(chan struct{}), locking: make(chan struct{}, 1)}
	ctx, l.cancel = context.WithCancel(ctx)
	go func() {
		defer close(l.done)
		var renewing sync.WaitGroup
		renewing.Go(func() { l.renewLocks(ctx) })
		defer l.leaveLocks(ctx)
		defer renewing.Wait()
		for delay := (backoff{}); ; {
			if conn, err := cfg.Dial(ctx); err == nil {
				l.serve(ctx, conn)
			}
			if !delay.wait(ctx) {
				return
			}
		}
	}()
	return l
}

// Ready is closed once the guest has joined the session, and dropped what it had cached before.
func (l *Link) Ready() <-chan struct{} { return l.ready }

// Close returns when nothing of the link runs any more.
func (l *Link) Close() {
	l.cancel()
	<-l.done
}

func send(conn net.Conn, r fileop.Reply) {
	_ = conn.SetWriteDeadline(time.Now().Add(sendTimeout)) // fails only if the write will
	if _, err := conn.Write(r.Encode()); err != nil {
		conn.Close()
	}
}

func signal(s fileop.Signal, id uint64) fileop.Reply {
	return fileop.Reply{Result: fileop.Result{ID: id, Signal: s}}
}

func (l *Link) serve(ctx context.Context, conn net.Conn) {
	var calls errgroup.Group
	calls.SetLimit(maxInFlight)
	defer func() { _ = calls.Wait() }() // none returns an error
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { conn.Close() })

	hello := signal(fileop.Hello, 0)
	hello.Data = []byte(l.cfg.Session)
	send(conn, hello)
	l.setConn(conn)
	defer l.setConn(nil)
	for from := bufio.NewReader(conn); ; {
		switch req, err := fileop.ReadRequest(from); {
		case err != nil:
			return
		case req.Op == fileop.Ready:
			l.readyOnce.Do(func() { close(l.ready) })
		case req.Op == fileop.Held:
			l.mu.Lock()
			if req.ID == l.hold {
				l.stopWaiting()
			}
			l.mu.Unlock()
		default:
			calls.Go(func() error {
				if req.Op == fileop.SetLocks {
					defer l.noteLocks()
				}
				if reply := l.cfg.Call(ctx, req); ctx.Err() == nil {
					send(conn, reply)
				}
				return nil
			})
		}
	}
}

func (l *Link) setConn(conn net.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conn = conn
	l.stopWaiting()
}

// stopWaiting ends the wait for an answer to a Hold. The caller holds mu.
func (l *Link) stopWaiting() {
	if l.held != nil {
		close(l.held)
		l.held = nil
	}
}

// Hold returns once the guest has no change in flight, and will begin none until release is called.
// If ctx ends first, a change that is caught in a capture fails in the guests restored from it.
func (l *Link) Hold(ctx context.Context) (release func()) {
	held := make(chan struct{})
	l.mu.Lock()
	l.hold++
	conn, id := l.conn, l.hold
	l.held = held
	l.mu.Unlock()
	if conn == nil {
		return func() {}
	}
	tell := func(s fileop.Signal) {
		defer time.AfterFunc(signalTimeout, func() { conn.Close() }).Stop()
		send(conn, signal(s, id))
	}
	tell(fileop.Hold)
	select {
	case <-held:
	case <-ctx.Done():
	}
	return func() { tell(fileop.Release) }
}

// backoff spaces the tries of something that keeps failing.
type backoff struct{ last time.Duration }

// wait reports false if ctx has ended.
func (b *backoff) wait(ctx context.Context) bool {
	b.last = min(max(2*b.last, 20*time.Millisecond), time.Second)
	return await.Sleep(ctx, b.last)
}
