package volumefs

import (
	"bufio"
	"context"
	"errors"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/hostd/internal/volume/volumelink"
	"github.com/warren-vm/warren/testkit/ensure"
)

func flock(f *os.File, how int) error {
	for {
		if err := unix.Flock(int(f.Fd()), how); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func tryLock(f *os.File) error { return flock(f, unix.LOCK_EX|unix.LOCK_NB) }

func lockRange(f *os.File, command int, kind int16, start, length int64) error {
	return unix.FcntlFlock(f.Fd(), command, &unix.Flock_t{Type: kind, Start: start, Len: length})
}

// rivals returns two sandboxes that have one file open. The first has locked it.
func rivals(t *testing.T, v *storedVolume) (a, b *guest, held, wanted *os.File) {
	a, b = newGuest(t, v, "a-1"), newGuest(t, v, "b-1")
	held, wanted = a.open("lock", 0), b.open("lock", 0)
	ensure.NoError(t, tryLock(held))
	if err := tryLock(wanted); !errors.Is(err, syscall.EAGAIN) {
		t.Fatalf("a second flock: %v", err)
	}
	return a, b, held, wanted
}

// onWait returns a channel that is closed once the guest has found a lock taken, and waits.
func (g *guest) onWait() <-chan struct{} {
	waiting := make(chan struct{})
	signal := sync.OnceFunc(func() { close(waiting) })
	g.served.Store(new(func(_ context.Context, req fileop.Request) {
		if req.Op == fileop.TestLock {
			signal()
		}
	}))
	return waiting
}

func (g *guest) wantLocksLost(held *os.File) {
	g.t.Helper()
	wantErrno(g.t, "a write to the locked file", ensure.ErrorOf(held.WriteString("x")), syscall.EIO)
	wantErrno(g.t, "any other change", os.Mkdir(g.path("d"), 0o755), syscall.EIO)
	wantErrno(g.t, "the lock again", tryLock(held), syscall.ENOLCK)
	ensure.NoError(g.t, flock(held, unix.LOCK_UN), os.Mkdir(g.path("d"), 0o755), os.Remove(g.path("d")))
}

func TestFlockHoldsBetweenSandboxesUntilItsFileIsClosed(t *testing.T) {
	a, b, held, wanted := rivals(t, newStoredVolume(t))
	wantErrno(t, "a second flock in the same sandbox", tryLock(a.open("lock", 0)), syscall.EAGAIN)
	ensure.NoError(t, lockRange(wanted, unix.F_SETLK, unix.F_WRLCK, 0, 0), flock(held, unix.LOCK_SH), flock(wanted, unix.LOCK_SH))

	waiting, got := b.onWait(), make(chan error)
	go func() { got <- flock(wanted, unix.LOCK_EX) }()
	<-waiting
	ensure.NoError(t, held.Close(), <-got)
	wantErrno(t, "after the handover", tryLock(a.open("lock", 0)), syscall.EAGAIN)
}

func TestFcntlLocksCoverRanges(t *testing.T) {
	v := newStoredVolume(t)
	a, b := newGuest(t, v, "a-1"), newGuest(t, v, "b-1")
	mine, theirs := a.open("f", 0), b.open("f", 0)
	ensure.NoError(t, lockRange(mine, unix.F_SETLK, unix.F_WRLCK, 0, 20), lockRange(mine, unix.F_SETLK, unix.F_WRLCK, 20, 10),
		lockRange(mine, unix.F_SETLK, unix.F_UNLCK, 5, 5), lockRange(mine, unix.F_SETLK, unix.F_RDLCK, 0, 2))
	ensure.NoError(t, lockRange(theirs, unix.F_OFD_SETLK, unix.F_WRLCK, 5, 5), lockRange(theirs, unix.F_OFD_SETLK, unix.F_RDLCK, 0, 2))
	wantErrno(t, "a byte that is still locked", lockRange(theirs, unix.F_SETLK, unix.F_RDLCK, 4, 1), syscall.EAGAIN)
	found := unix.Flock_t{Type: unix.F_RDLCK, Start: 12, Len: 1}
	if ensure.NoError(t, unix.FcntlFlock(theirs.Fd(), unix.F_GETLK, &found)); found.Type != unix.F_WRLCK || found.Start != 10 || found.Len != 20 {
		t.Errorf("F_GETLK gives %+v", found)
	}

	// Any close ends a process's locks, and only the last ends an open file description's.
	ensure.NoError(t, a.open("f", 0).Close(), lockRange(theirs, unix.F_OFD_SETLK, unix.F_WRLCK, 0, 0), b.open("f", 0).Close())
	wantErrno(t, "after another file's close", lockRange(mine, unix.F_SETLK, unix.F_RDLCK, 0, 1), syscall.EAGAIN)
	ensure.NoError(t, theirs.Close())
	ensure.Eventually(t, "the lock is free", func() bool { return lockRange(mine, unix.F_SETLK, unix.F_WRLCK, 0, 0) == nil })
}

func TestASignalEndsAWaitAndAnExitEndsALock(t *testing.T) {
	v := newStoredVolume(t)
	a, b := newGuest(t, v, "a-1"), newGuest(t, v, "b-1")
	holder := exec.Command("sh", "-c", `exec 3> "$0"; flock 3; echo locked; exec cat`, a.path("lock"))
	defer ensure.Value(holder.StdinPipe()).Close()
	out := ensure.Value(holder.StdoutPipe())
	ensure.NoError(t, holder.Start())
	ensure.Value(bufio.NewReader(out).ReadString('\n'))

	// flock's timeout is a signal.
	if got := sh(t, b.dir, "flock -w 0.2 -E 7 lock true; echo $?"); got != "7\n" {
		t.Errorf("a wait with a timeout gives %q", got)
	}
	ensure.NoError(t, holder.Process.Kill())
	_ = holder.Wait()
	sh(t, b.dir, "flock lock true")
}

func TestLocksKeepACounterRightAcrossATakeover(t *testing.T) {
	v := newStoredVolume(t)
	guests := []*guest{newGuest(t, v, "a-1"), newGuest(t, v, "b-1")}
	var counting sync.WaitGroup
	for i := range 4 {
		f := guests[i%2].open("count", os.O_SYNC)
		counting.Go(func() {
			for round := range 10 {
				text := make([]byte, 8)
				ensure.NoError(t, flock(f, unix.LOCK_EX))
				length, _ := f.ReadAt(text, 0)
				n, _ := strconv.Atoi(string(text[:length]))
				if i == 0 && round == 2 {
					v.takeOver()
				}
				ensure.Value(f.WriteAt([]byte(strconv.Itoa(n+1)), 0))
				ensure.NoError(t, flock(f, unix.LOCK_UN))
			}
		})
	}
	counting.Wait()
	guests[0].wantFile("count", "40")
}

func TestLocksOutlastHostdAndAPauseThatNobodyUsed(t *testing.T) {
	a, _, held, wanted := rivals(t, newStoredVolume(t))
	a.end(volumelink.ErrGuestKeepsRunning)
	a.link.Close()
	wantErrno(t, "while hostd is down", tryLock(wanted), syscall.EAGAIN)
	a.connect("a-1")
	ensure.Value(held.WriteString("after a restart"))
	a.connect("a-2")
	ensure.Value(held.WriteString("after a resume"))
	wantErrno(t, "after a resume", tryLock(wanted), syscall.EAGAIN)
}

func TestASandboxWhoseLockWasTakenChangesNothing(t *testing.T) {
	t.Run("during a pause", func(t *testing.T) {
		a, _, held, wanted := rivals(t, newStoredVolume(t))
		a.link.Close()
		ensure.NoError(t, tryLock(wanted), flock(wanted, unix.LOCK_UN))
		a.connect("a-2")
		a.wantLocksLost(held)
	})
	t.Run("from a silent host", func(t *testing.T) {
		v := newStoredVolume(t)
		a, _, held, wanted := rivals(t, v)
		a.end(volumelink.ErrGuestKeepsRunning)
		a.link.Close()
		v.lockLease = 50 * time.Millisecond
		v.takeOver()
		ensure.NoError(t, flock(wanted, unix.LOCK_EX))
		a.connect("a-1")
		a.wantLocksLost(held)
	})
	t.Run("by the source of a fork", func(t *testing.T) {
		a, _, held, wanted := rivals(t, newStoredVolume(t))
		a.end(volumelink.ErrGuestKeepsRunning)
		a.connect("child-1")
		a.wantLocksLost(held)
		wantErrno(t, "the source's lock", tryLock(wanted), syscall.EAGAIN)
	})
}
