package process

import (
	"errors"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// One goroutine copies all of a command's output, so that standard output and standard error keep their order as far as
// two pipes can: graders look for a test's lines on one between markers on the other. An edge-triggered epoll instance
// lists the pipes in the order in which they were written to.

// maxPipeBytes is the most that a pipe can hold, and so the most that an ended command has left unread.
const maxPipeBytes = 1 << 20

var buffers = sync.Pool{New: func() any { return new([chunkBytes]byte) }}

// watchPipes sets s.ready. It must be called before the command can write.
func (s *stdio) watchPipes() error {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	_, err = unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_NONBLOCK) // which lets Go wait for it
	for i, src := range s.sources {
		err = errors.Join(err, unix.EpollCtl(fd, unix.EPOLL_CTL_ADD, src.fd, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: int32(i)}))
	}
	s.ready = os.NewFile(uintptr(fd), "pipes")
	return err
}

// cutOff makes pump stop at what has been written so far, even if a writer remains.
func (s *stdio) cutOff() {
	_ = s.ready.SetReadDeadline(time.Unix(1, 0)) // fails only if the pump has finished
}

// discard reads what survivors of an ended command still write, so that they get no SIGPIPE.
func (s *stdio) discard() {
	_ = s.ready.SetReadDeadline(time.Time{})
	s.pump(func(kind, []byte) {})
}

// pump passes on the output until its last writer closes it, or until cutOff. It holds no buffer while it waits.
func (s *stdio) pump(write func(kind, []byte)) {
	conn, err := s.ready.SyscallConn()
	if err != nil {
		return
	}
	// turn copies once from the source that has waited longest, and reports whether there was one.
	turn := func(fd uintptr) bool {
		if s.queueReady(int(fd)); len(s.queue) == 0 {
			return false
		}
		return s.copyNext(write)
	}
	for s.closed < len(s.sources) && err == nil {
		err = conn.Read(turn)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		_ = conn.Control(func(fd uintptr) { // fails only if the file was closed meanwhile
			for limit := s.copied + 2*maxPipeBytes; s.copied < limit && s.closed < len(s.sources) && turn(fd); {
			}
		})
	}
}

// progress is the pump's place in a command's output.
type progress struct {
	// queue has the indexes of the sources that may have more to read, in their order.
	queue []int
	// hungUp marks the sources without a writer, and ended those that have also been read to their end.
	hungUp, ended [2]bool
	closed        int
	copied        int64
}

// queueReady adds the sources that have been written to.
func (s *stdio) queueReady(epoll int) {
	if s.pty {
		s.queue = append(s.queue[:0], 0)
		return
	}
	var events [2]unix.EpollEvent
	n, err := unix.EpollWait(epoll, events[:], 0)
	for errors.Is(err, unix.EINTR) {
		n, err = unix.EpollWait(epoll, events[:], 0)
	}
	for _, event := range events[:max(n, 0)] {
		i := int(event.Fd)
		s.hungUp[i] = s.hungUp[i] || event.Events&unix.EPOLLHUP != 0
		if !s.ended[i] && !slices.Contains(s.queue, i) {
			s.queue = append(s.queue, i)
		}
	}
}

// copyNext reads once from the first source in the queue. It reports whether it is worth looking for more at once.
func (s *stdio) copyNext(write func(kind, []byte)) bool {
	i := s.queue[0]
	s.queue = slices.Delete(s.queue, 0, 1)
	buf := buffers.Get().(*[chunkBytes]byte)
	defer buffers.Put(buf)
	n, err := unix.Read(s.sources[i].fd, buf[:])
	for errors.Is(err, unix.EINTR) {
		n, err = unix.Read(s.sources[i].fd, buf[:])
	}
	switch {
	case errors.Is(err, unix.EAGAIN):
		return !s.pty
	case n <= 0: // a terminal ends with EIO
		s.ended[i], s.closed = true, s.closed+1
		return true
	case n == len(buf) || s.hungUp[i]:
		// No event will announce the rest of the data, or the end.
		s.queue = append(s.queue, i)
	}
	s.copied += int64(n)
	write(s.sources[i].kind, buf[:n])
	return true
}
