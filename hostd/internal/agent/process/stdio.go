package process

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agent/account"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// maxPipeBytes is the most that a pipe can hold, and so the most that an ended command has left unread.
const maxPipeBytes = 1 << 20

// stdio is the agent's side of a command's standard streams.
type stdio struct {
	input   *os.File // nil if the command reads /dev/null
	sources []source
	pty     bool
	turn    chan struct{} // held while writing to input, so that writes do not interleave

	childFDs []uintptr
	toClose  []int // the command's side, once it has started
}

type source struct {
	kind kind
	file *os.File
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

func (s *stdio) openPipes(stdin bool, null *os.File) (err error) {
	const readEnd, writeEnd = 0, 1
	if !stdin {
		s.childFDs = append(s.childFDs, null.Fd())
	} else if s.input, err = s.pipe(writeEnd); err != nil {
		return err
	}
	for _, k := range []kind{stdout, stderr} {
		file, err := s.pipe(readEnd)
		if err != nil {
			return err
		}
		s.sources = append(s.sources, source{k, file})
	}
	return nil
}

// pipe returns one end of a new pipe, and gives the other to the command.
func (s *stdio) pipe(ours int) (*os.File, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, err
	}
	if _, err := unix.FcntlInt(uintptr(ends[ours]), unix.F_SETFL, unix.O_NONBLOCK); err != nil {
		closeAll(ends[:]...)
		return nil, err
	}
	s.childFDs = append(s.childFDs, uintptr(ends[1-ours]))
	s.toClose = append(s.toClose, ends[1-ours])
	return os.NewFile(uintptr(ends[ours]), "pipe"), nil
}

func (s *stdio) openTerminal(size envd.Size) error {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	master, err := unix.Open("/dev/ptmx", flags|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	s.input = os.NewFile(uintptr(master), "terminal")
	s.sources = []source{{terminal, s.input}}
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
	s.closeInput()
	for _, src := range s.sources {
		_ = src.file.Close()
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

// cutOff makes each pump stop at what has been written so far, even if a writer remains.
func (s *stdio) cutOff() {
	for _, src := range s.sources {
		_ = src.file.SetReadDeadline(time.Unix(1, 0)) // fails only if the pump has finished
	}
}

var buffers = sync.Pool{New: func() any { return new([chunkBytes]byte) }}

// pump copies the source to out until its last writer closes it, or until cutOff. It holds no
// buffer while it waits.
func (src source) pump(out *output) {
	conn, err := src.file.SyscallConn()
	if err != nil {
		return
	}
	// copyOnce returns the number of bytes, which is 0 at the end and -1 if there are none yet.
	copyOnce := func(fd uintptr) int {
		buf := buffers.Get().(*[chunkBytes]byte)
		defer buffers.Put(buf)
		n, err := unix.Read(int(fd), buf[:])
		for errors.Is(err, unix.EINTR) {
			n, err = unix.Read(int(fd), buf[:])
		}
		if errors.Is(err, unix.EAGAIN) {
			return -1
		}
		if n <= 0 {
			return 0 // a terminal ends with EIO
		}
		out.write(src.kind, buf[:n])
		return n
	}
	for n := 1; n > 0 && err == nil; {
		err = conn.Read(func(fd uintptr) bool {
			n = copyOnce(fd)
			return n >= 0
		})
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		_ = conn.Control(func(fd uintptr) { // fails only if the file was closed meanwhile
			for n, total := 1, 0; n > 0 && total < maxPipeBytes; total += n {
				n = copyOnce(fd)
			}
		})
	}
}

// discard reads what survivors of a killed command still write, so that they get no SIGPIPE.
func (src source) discard() {
	_ = src.file.SetReadDeadline(time.Time{})
	_, _ = io.Copy(io.Discard, src.file)
	_ = src.file.Close()
}
