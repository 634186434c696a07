package process

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agent/account"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// stdio is the agent's side of a command's standard streams.
type stdio struct {
	input   *os.File // nil if the command reads /dev/null
	sources []source
	// ready can be read when a source can. It is the terminal, or an epoll instance that has both pipes.
	ready *os.File
	pty   bool
	turn  chan struct{} // held while writing to input, so that writes do not interleave

	progress

	childFDs []uintptr
	toClose  []int // the command's side, once it has started
}

type source struct {
	kind kind
	fd   int
}

func openStdio(req envd.StartRequest, user account.User, null *os.File) (*stdio, error) {
	s := &stdio{turn: make(chan struct{}, 1), pty: req.PTY != nil}
	var err error
	if s.pty {
		err = s.openTerminal(req.PTY.Size)
	} else {
		err = s.openPipes(req.Stdin == nil || *req.Stdin, null)
	}
	for _, fd := range s.toClose {
		// Give the streams to the user, or opening /dev/stdout or the terminal by name would be denied.
		if err == nil && user.UID != 0 {
			err = unix.Fchown(fd, int(user.UID), -1)
		}
	}
	if err != nil {
		s.closeChildSide()
		s.close()
		return nil, fmt.Errorf("open the command's standard streams: %w", err)
	}
	return s, nil
}

func (s *stdio) openPipes(stdin bool, null *os.File) error {
	const readEnd, writeEnd = 0, 1
	if !stdin {
		s.childFDs = append(s.childFDs, null.Fd())
	} else {
		fd, err := s.pipe(writeEnd)
		if err != nil {
			return err
		}
		s.input = os.NewFile(uintptr(fd), "pipe")
	}
	for _, k := range []kind{stdout, stderr} {
		fd, err := s.pipe(readEnd)
		if err != nil {
			return err
		}
		s.sources = append(s.sources, source{k, fd})
	}
	return s.watchPipes()
}

// pipe returns one end of a new pipe, and gives the other to the command.
func (s *stdio) pipe(ours int) (int, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return -1, err
	}
	if _, err := unix.FcntlInt(uintptr(ends[ours]), unix.F_SETFL, unix.O_NONBLOCK); err != nil {
		closeAll(ends[:]...)
		return -1, err
	}
	s.childFDs = append(s.childFDs, uintptr(ends[1-ours]))
	s.toClose = append(s.toClose, ends[1-ours])
	return ends[ours], nil
}

func (s *stdio) openTerminal(size envd.Size) error {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	master, err := unix.Open("/dev/ptmx", flags|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	s.input = os.NewFile(uintptr(master), "terminal")
	s.sources, s.ready = []source{{terminal, master}}, s.input
	if err := unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0); err != nil {
		return err
	}
	slave, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER, flags)
	if errno != 0 {
		return errno
	}
	s.childFDs, s.toClose = []uintptr{slave, slave, slave}, []int{int(slave)}
	modes, err := unix.IoctlGetTermios(int(slave), unix.TCGETS)
	if err != nil {
		return err
	}
	modes.Iflag |= unix.IUTF8 // backspace erases a whole character
	return errors.Join(unix.IoctlSetTermios(int(slave), unix.TCSETS, modes), s.resize(size))
}

func (s *stdio) closeChildSide() { closeAll(s.toClose...) }

func (s *stdio) closeInput() {
	if s.input != nil {
		_ = s.input.Close() // closing twice is harmless
	}
}

func (s *stdio) close() {
	if s.closeInput(); s.pty {
		return
	}
	if s.ready != nil {
		_ = s.ready.Close()
	}
	for _, src := range s.sources {
		closeAll(src.fd)
	}
}

func (s *stdio) resize(size envd.Size) error {
	if !s.pty {
		return envd.Errorf(envd.FailedPrecondition, "the command has no terminal")
	}
	conn, err := s.input.SyscallConn()
	if err != nil {
		return err
	}
	if conn.Control(func(fd uintptr) {
		err = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Cols})
	}) != nil {
		return envd.Errorf(envd.NotFound, "the command's terminal is closed")
	}
	return err
}

// write blocks while the command's input is full.
func (s *stdio) write(ctx context.Context, data []byte) error {
	if s.input == nil {
		return envd.Errorf(envd.FailedPrecondition, "stdin not enabled: the command was started without it")
	}
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = s.input.SetWriteDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	n, err := s.input.Write(data)
	if !stop() {
		<-interrupted
		_ = s.input.SetWriteDeadline(time.Time{})
	}
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return fmt.Errorf("the command took %d of %d bytes of input: %w", n, len(data), ctx.Err())
	default:
		return envd.Errorf(envd.FailedPrecondition, "the command's stdin is closed; it took %d of %d bytes", n, len(data))
	}
}
