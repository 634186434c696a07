package proxy

import (
	"net"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// longTransferBytes is the size from which the proxy moves a transfer in large pieces.
	longTransferBytes = 1 << 20
	wakeBytes         = 256 << 10
	// maxWakeDelay is how long fewer than wakeBytes can wait.
	maxWakeDelay = time.Millisecond
)

// wakeups has the kernel wake a socket's reader for every wakeBytes of a long transfer, and not for every packet. Waking costs
// more than copying does, and larger pieces also cost the receiver less. A transfer ends at its first pause.
type wakeups struct {
	raw syscall.RawConn

	mu sync.Mutex
	// bytes counts the transfer up to longTransferBytes. From then on, pause is running.
	bytes int
	pause *time.Timer
}

// newWakeups returns nil if conn is not a plain socket.
func newWakeups(conn net.Conn) *wakeups {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return nil
	}
	raw, _ := tcp.SyscallConn() // it fails only for the zero value
	return &wakeups{raw: raw}
}

// count notes that the reader has got n bytes.
func (w *wakeups) count(n int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	before := w.bytes
	switch w.bytes = min(w.bytes+n, longTransferBytes); {
	case before == longTransferBytes:
		w.pause.Reset(maxWakeDelay)
	case w.bytes == longTransferBytes:
		w.wakeAt(wakeBytes)
		w.pause = time.AfterFunc(maxWakeDelay, w.endTransfer)
	}
}

func (w *wakeups) endTransfer() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.bytes = 0
	w.wakeAt(1) // which wakes the reader if anything has arrived
}

func (w *wakeups) wakeAt(bytes int) {
	_ = w.raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVLOWAT, bytes) }) // it may be closed
}

// arrived returns how many bytes can be read without waiting.
func (w *wakeups) arrived() (n int) {
	_ = w.raw.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), unix.SIOCINQ) }) // the next read meets an error again
	return n
}
