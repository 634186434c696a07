package vmm_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/block"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
)

// wantDirectDevice checks that a VMM has one block device open, with O_DIRECT.
func wantDirectDevice(t *testing.T, pid int) {
	t.Helper()
	var direct []bool
	for _, path := range must(filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid)))(t) {
		if info, err := os.Stat(path); err == nil && info.Mode().Type() == fs.ModeDevice {
			about := must(os.ReadFile(fmt.Sprintf("/proc/%d/fdinfo/%s", pid, filepath.Base(path))))(t)
			flags := must(strconv.ParseInt(string(regexp.MustCompile(`flags:\s*(\d+)`).FindSubmatch(about)[1]), 8, 64))(t)
			direct = append(direct, flags&unix.O_DIRECT != 0)
		}
	}
	if len(direct) != 1 || !direct[0] {
		t.Errorf("the VMM should have one block device, with O_DIRECT, and has %v", direct)
	}
}

// The image has one file and no programs, since importing the base image takes the lab minutes.
func TestGuestOnUblkKeepsItsWritesThroughAPause(t *testing.T) {
	if !harness.Lab() {
		t.Skip("only the lab runs this, since it loads a kernel module")
	}
	ensure.NoError(t, exec.Command("modprobe", "ublk_drv").Run())
	ctx, r := t.Context(), emptyRig(t, "ublk", storageapi.Ublk)
	files := map[string][]byte{"old": make([]byte, 256<<10), "before": make([]byte, 256<<10), "after": make([]byte, 256<<10)}
	for _, content := range files {
		must(rand.Read(content))(t)
	}
	tree, image := t.TempDir(), filepath.Join(t.TempDir(), "image")
	ensure.NoError(t, os.WriteFile(filepath.Join(tree, "old"), files["old"], 0o644), exec.Command("mke2fs", "-q", "-t", "ext4", "-b", "4096", "-d", tree, image, "32M").Run())
	small := hostrpc.Machine{CPUs: 1, MemoryMiB: 256, DiskMiB: 32}
	must(storageapi.Import.Call(ctx, r.host.Storage, storageapi.ImportRequest{Capture: "image", Path: image, Meta: microvm.Meta{Machine: small}.Encode()}))(t)

	vm := r.boot(t, "image", small)
	t.Log("booted")
	wantDirectDevice(t, r.pid(t, vm))
	ensure.NoError(t, vm.Envd().WriteFile(ctx, "root", "/before", bytes.NewReader(files["before"])))
	ensure.NoError(t, vm.Sync(ctx))
	paused := capture(t, vm, microvm.CaptureOptions{Final: func() error { return nil }})
	vm.Destroy()
	t.Log("paused")

	vm = r.restore(t, paused)
	wantDirectDevice(t, r.pid(t, vm))
	old := must(vm.Envd().ReadFile(ctx, "root", "/old"))(t)
	defer old.Close()
	if !bytes.Equal(must(io.ReadAll(old))(t), files["old"]) {
		t.Error("the guest read the wrong bytes from the image")
	}
	ensure.NoError(t, vm.Envd().WriteFile(ctx, "root", "/after", bytes.NewReader(files["after"])))
	last := capture(t, vm, microvm.CaptureOptions{DiskOnly: true})

	// The disk alone has all, as seen through the other front end.
	served := slot.ServedFiles{Dir: r.maker.Dir, Client: r.host.Storage}
	ensure.NoError(t, block.WithSlot(ctx, served, storageapi.AttachRequest{Capture: last}, func(_ storageapi.Slot, drive string) error {
		if out, err := exec.Command("e2fsck", "-y", "-E", "journal_only", drive).CombinedOutput(); err != nil {
			return fmt.Errorf("replay the journal: %w: %s", err, out)
		}
		for name, want := range files {
			if got, err := exec.Command("debugfs", "-R", "cat /"+name, drive).Output(); err != nil || !bytes.Equal(got, want) {
				t.Errorf("/%s is wrong on the captured disk, with %d bytes: %v", name, len(got), err)
			}
		}
		return nil
	}))

	ensure.NoError(t, r.server.Signal(unix.SIGTERM))
	if state := must(r.server.Wait())(t); !state.Success() {
		t.Errorf("under a running guest, the storage server ended with %v", state)
	}
	if left, err := os.ReadDir("/sys/class/ublk-char"); len(left) > 0 || err != nil {
		t.Error(errors.Join(fmt.Errorf("the devices %v are left", left), err))
	}
}
