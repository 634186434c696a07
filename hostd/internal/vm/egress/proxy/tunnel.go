package proxy

import (
	"errors"
	"io"
	"net"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// tunnel passes bytes both ways as they are, beginning with those that were already read.
func (s *session) tunnel(server net.Conn, fromGuest, fromServer []byte) {
	line := s.note()
	half := func(dst, src net.Conn, first []byte, count *atomic.Int64) {
		_, err := countingWriter{dst, count}.Write(first)
		if err == nil {
			err = pump(dst, src, count)
		}
		if err == nil {
			err = closeWrite(dst)
		}
		if err != nil {
			abort(server)
			s.reset()
		}
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		half(server, s.conn, fromGuest, &line.Sent)
	}()
	half(s.conn, server, fromServer, &line.Received)
	<-done
}

// closeWrite is for the connections of this package, which all have the method.
func closeWrite(conn net.Conn) error { return conn.(interface{ CloseWrite() error }).CloseWrite() }

// pump copies until src ends. Between plain sockets it moves only what has arrived, so that the kernel does the
// copying, an idle connection holds no pipe, and the count is never behind.
func pump(dst, src net.Conn, count *atomic.Int64) error {
	from := newWakeups(src)
	if _, plain := dst.(*net.TCPConn); !plain || from == nil {
		_, err := io.Copy(countingWriter{dst, count}, src)
		return err
	}
	for {
		size, err := awaitBytes(from.raw)
		if err != nil || size == 0 {
			return err
		}
		from.count(size)
		moved, err := io.CopyN(dst, src, int64(size))
		if count.Add(moved); err != nil {
			return err
		}
	}
}

// awaitBytes returns how many bytes can be read at once, or 0 at the stream's end.
func awaitBytes(raw syscall.RawConn) (size int, err error) {
	failed := raw.Read(func(fd uintptr) bool {
		if size, err = unix.IoctlGetInt(int(fd), unix.SIOCINQ); err == nil && size == 0 {
			size, _, err = unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK)
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	if failed != nil {
		return 0, failed
	}
	return size, err
}

type countingWriter struct {
	to    io.Writer
	count *atomic.Int64
}

func (w countingWriter) Write(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	n, err := w.to.Write(p)
	w.count.Add(int64(n))
	return n, err
}
