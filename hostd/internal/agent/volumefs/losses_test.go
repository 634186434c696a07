package volumefs

import (
	"errors"
	"os"
	"syscall"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

func (g *guest) open(name string, flag int) *os.File {
	f := ensure.Value(os.OpenFile(g.path(name), os.O_RDWR|os.O_CREATE|flag, 0o644))
	g.t.Cleanup(func() { f.Close() })
	return f
}

func wantErrno(t *testing.T, what string, err error, want syscall.Errno) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func TestWhatWasSyncedSurvivesTheHomeWithoutAnError(t *testing.T) {
	v := newStoredVolume(t)
	g := newGuest(t, v, "s")
	log := g.openLog()
	ensure.Value(log.WriteString("fsync "))
	ensure.NoError(t, log.Sync())
	v.takeOver()
	ensure.Value(g.open("log", os.O_APPEND|os.O_SYNC).WriteString("O_SYNC "))
	v.takeOver()
	sh(t, g.dir, "mv log moved && sync .")
	v.takeOver()
	ensure.Value(log.WriteString("on"))
	ensure.NoError(t, log.Sync())
	g.wantFile("moved", "fsync O_SYNC on")
}

func TestWritesThatAreLostWithTheHomeFailTheNextFsync(t *testing.T) {
	v := newStoredVolume(t)
	g := newGuest(t, v, "s")
	log, closed, untouched := g.openLog(), g.open("closed", 0), g.open("untouched", 0)
	ensure.Value(log.WriteString("kept "))
	ensure.NoError(t, log.Sync())
	ensure.Value(log.WriteString("lost "))
	ensure.Value(closed.WriteString("lost"))
	ensure.NoError(t, closed.Close())
	v.takeOver()
	g.connect("resumed")

	wantErrno(t, "a write after the gap", ensure.ErrorOf(log.WriteString("x")), syscall.EIO)
	ensure.Value(untouched.WriteString("fine"))
	ensure.NoError(t, untouched.Sync())
	wantErrno(t, "the next fsync", log.Sync(), syscall.EIO)
	wantErrno(t, "an fsync after opening again", g.open("closed", 0).Sync(), syscall.EIO)
	ensure.Value(log.WriteString("again"))
	ensure.NoError(t, log.Sync())
	g.wantFile("log", "kept again")

	made := g.open("made", 0)
	v.takeOver()
	g.open("other", 0)
	wantErrno(t, "a write to a file that was lost", ensure.ErrorOf(made.WriteString("x")), syscall.ESTALE)
	wantErrno(t, "an fsync after a name was lost", untouched.Sync(), syscall.EIO)
}
