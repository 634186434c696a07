package boot

import (
	"io/fs"
	"net"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

func TestMain(m *testing.M) { os.Exit(testnet.Run(m.Run)) }

func TestRunKeepsWhatTheImagePutThere(t *testing.T) {
	testnet.Require(t)
	for size, wantMemory := range map[int]bool{2 << 20: true, maxRunBytes + 1: false} {
		run := t.TempDir()
		const mode = fs.ModeDir | fs.ModeSetgid | 0o775
		ensure.NoError(t, os.Mkdir(run+"/postgresql", 0o700), os.Chmod(run+"/postgresql", mode), unix.Mkfifo(run+"/pipe", 0o600),
			os.WriteFile(run+"/postgresql/caf\xe9", make([]byte, size), 0o600), os.Symlink("postgresql/caf\xe9", run+"/link"))
		ensure.NoError(t, mountRun(run))
		if info, err := os.Stat(run + "/postgresql"); err != nil || info.Mode() != mode {
			t.Errorf("the directory is %v, %v", info, err)
		}
		if got, err := os.ReadFile(run + "/link"); err != nil || len(got) != size {
			t.Errorf("the link leads to %d of %d bytes, %v", len(got), size, err)
		}
		if _, err := os.Stat(run + "/pipe"); err != nil {
			t.Error(err)
		}
		if inMemory := unix.Unmount(run, 0) == nil; inMemory != wantMemory {
			t.Errorf("with %d bytes, in memory: %v", size, inMemory)
		}
	}
}

func TestSaveRunLeavesBothSidesAsABootWould(t *testing.T) {
	testnet.Require(t)
	run, covered := t.TempDir(), t.TempDir()
	ensure.NoError(t, mountRun(run), os.WriteFile(run+"/new", nil, 0o600), os.WriteFile(covered+"/old", nil, 0o600))
	defer func() { ensure.NoError(t, unix.Unmount(run, unix.MNT_DETACH)) }()
	defer ensure.Value(net.Listen("unix", run+"/s")).Close()
	// The second call is that of a guest whose /run is on the disk.
	ensure.NoError(t, SaveRun(run, covered), SaveRun(covered, covered))
	for _, dir := range []string{run, covered} {
		if got := ensure.Value(os.ReadDir(dir)); len(got) != 1 || got[0].Name() != "new" {
			t.Errorf("%s has %v", dir, got)
		}
	}
}
