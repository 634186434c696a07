package agent

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

func runTool(t *testing.T, name string, args ...string) {
	t.Helper()
	if out, err := exec.CommandContext(t.Context(), name, args...).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", name, err, out)
	}
}

func TestListedBlocksCanBeOverwrittenWithoutHarm(t *testing.T) {
	testnet.Require(t)
	const files, fileBytes, unit = 800, 13 << 10, agentapi.FreeBlockBytes
	content := func(i int) []byte { return bytes.Repeat([]byte{byte(i), byte(i >> 8), 1, 1}, fileBytes/4) }
	for _, blockBytes := range []string{"1024", "4096"} {
		t.Run("blocks of "+blockBytes, func(t *testing.T) {
			image, dir := filepath.Join(t.TempDir(), "image"), t.TempDir()
			name := func(i int) string { return filepath.Join(dir, fmt.Sprint(i)) }
			runTool(t, "mke2fs", "-q", "-t", "ext4", "-b", blockBytes, image, "64M")
			runTool(t, "mount", "-o", "loop", image, dir)
			defer func() { _ = unix.Unmount(dir, unix.MNT_DETACH) }()
			fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
			ensure.NoError(t, err)
			for i := range files {
				ensure.NoError(t, os.WriteFile(name(i), content(i), 0o600))
			}
			ensure.NoError(t, unix.Syncfs(fd))
			for i := 0; i < files; i += 2 {
				ensure.NoError(t, os.Remove(name(i)))
			}
			var st unix.Stat_t
			ensure.NoError(t, unix.Fstat(fd, &st))
			ensure.NoError(t, unix.Fsync(fd))
			var runs [][2]uint32
			for from := uint32(0); ; {
				reply, err := freeBlocks(fd, st.Dev, from, 300)
				ensure.NoError(t, err)
				if runs, from = append(runs, reply.Runs...), reply.Next; len(reply.Runs) > 300 {
					t.Errorf("a reply has %d runs", len(reply.Runs))
				}
				if from == 0 {
					break
				}
			}
			ensure.NoError(t, unix.Close(fd))
			ensure.NoError(t, unix.Unmount(dir, 0))

			// Each deleted file left a gap, though a few may lie side by side.
			if len(runs) < files/2*9/10 {
				t.Errorf("%d deleted files left %d runs", files/2, len(runs))
			}
			disk, err := os.ReadFile(image)
			ensure.NoError(t, err)
			var end uint32
			for _, r := range runs {
				if r[0] < end {
					t.Fatalf("the run at block %d is out of order", r[0])
				}
				end = r[0] + r[1]
				copy(disk[r[0]*unit:end*unit], bytes.Repeat([]byte{0xff}, int(r[1]*unit)))
			}
			ensure.NoError(t, os.WriteFile(image, disk, 0o600))
			runTool(t, "e2fsck", "-fn", image)
			runTool(t, "mount", "-o", "loop,ro", image, dir)
			for i := 1; i < files; i += 2 {
				if got, err := os.ReadFile(name(i)); err != nil || !bytes.Equal(got, content(i)) {
					t.Fatalf("file %d has changed: %v", i, err)
				}
			}
		})
	}
}

func TestAListIsDueOnceEnoughHasBeenFreed(t *testing.T) {
	const enough = agentapi.MinFreedBytes
	var l freeSpace
	want := func(what string, churn int64, want bool) {
		t.Helper()
		if got := l.due(0, churn); got != want {
			t.Errorf("%s: got %v", what, got)
		}
	}
	want("after a boot", 0, true)
	want("after a list that was lost", 0, true)
	l.noteDiscarded(agentapi.Discarded{})
	want("with too little freed", enough-1, false)
	want("with enough freed", enough, true)
	want("with much space reserved", -100*enough, false)
	want("with enough freed after that", -99*enough, true)
}
