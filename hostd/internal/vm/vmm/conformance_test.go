package vmm_test

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/setup/assets"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/qemu"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/harness"
)

func TestVMMIsTheChosenExecutableUnderItsOwnUIDAndRoot(t *testing.T) {
	r := newRig(t)
	var executable string
	if harness.VMM() == "qemu" {
		executable = must(exec.LookPath(qemu.Executable))(t)
	} else {
		var err error
		if executable, _, err = assets.FindFirecracker(cmp.Or(os.Getenv("WARREN_ASSETS_DIR"), assets.DefaultDir)); err != nil {
			t.Fatal(err)
		}
	}
	uids := map[string]bool{}
	for _, vm := range []*microvm.VM{r.restore(t, template), r.restore(t, template)} {
		proc := fmt.Sprintf("/proc/%d/", r.pid(t, vm))
		// The jailer runs a copy, so the content is compared.
		if !bytes.Equal(must(os.ReadFile(proc+"exe"))(t), must(os.ReadFile(executable))(t)) {
			t.Errorf("the VMM is not %s", executable)
		}

		status := string(must(os.ReadFile(proc + "status"))(t))
		field := func(name string) []string {
			return strings.Fields(regexp.MustCompile(`(?m)^` + name + `:(.*)$`).FindStringSubmatch(status)[1])
		}
		ids := slices.Compact(append(field("Uid"), field("Gid")...))
		if uid := must(strconv.Atoi(ids[0]))(t); len(ids) != 1 || uid < slot.FirstUID || uids[ids[0]] {
			t.Errorf("the VMM runs as %v; others ran as %v", ids, uids)
		}
		uids[ids[0]] = true
		if caps := field("CapEff")[0]; strings.Trim(caps, "0") != "" {
			t.Errorf("the VMM has capabilities %s", caps)
		}

		if field("THP_enabled")[0] != "0" {
			t.Error("the VMM may have transparent huge pages")
		}

		root := r.maker.Files.Path(vm.Slot())
		if harness.VMM() == "firecracker" {
			root = filepath.Join(r.maker.Dir, "slots", vm.Slot(), filepath.Base(executable), "vm", "root")
		}
		if !os.SameFile(must(os.Stat(proc+"root/"))(t), must(os.Stat(root))(t)) {
			t.Errorf("the VMM's root is not %s", root)
		}
		for _, ns := range []string{"ns/net", "ns/pid"} {
			if must(os.Readlink(proc+ns))(t) == must(os.Readlink("/proc/self/"+ns))(t) {
				t.Errorf("the VMM shares the host's %s", ns)
			}
		}
		if cgroups := string(must(os.ReadFile(proc + "cgroup"))(t)); !strings.Contains(cgroups, "/slot-") {
			t.Errorf("the VMM is in no slot's cgroup:\n%s", cgroups)
		}
		t.Logf("%s ran as uid %s in %s", executable, ids[0], root)
	}
}

func TestGuestHasItsMachineAndDevices(t *testing.T) {
	vm := newRig(t).restore(t, template)
	got := sh(t, vm, `nproc; cat /sys/block/vd?/size; ls /sys/bus/virtio/drivers/virtio_balloon | grep -c ^virtio`)
	if want := fmt.Sprintf("1\n%d\n8\n8\n8\n8\n1", hostrpc.BaseDiskMiB<<11); got != want {
		t.Errorf("got CPUs, drives' sectors and balloons\n%s\nwant\n%s", got, want)
	}
}

func TestFirecrackersGuestCannotRunVMsOfItsOwn(t *testing.T) {
	if harness.VMM() != "firecracker" {
		t.Skip("an emulated guest has no access to the host's KVM")
	}
	flags := strings.Fields(sh(t, newRig(t).restore(t, template), `grep -m1 ^flags /proc/cpuinfo`))
	if !slices.Contains(flags, "sse2") || slices.Contains(flags, "vmx") || slices.Contains(flags, "svm") {
		t.Errorf("the guest has the %v", flags)
	}
}

// The guest's state: a file that exists in memory alone, and one that is on the disk alone.
const (
	mutate = `head -c 256K /dev/urandom >> /dev/shm/f; dd if=/dev/urandom of=/f bs=64K count=2 iflag=fullblock oflag=direct,append conv=notrunc status=none; `
	digest = `dd if=/f bs=64K iflag=direct status=none | cat - /dev/shm/f /proc/sys/kernel/random/boot_id | cksum`
)

func TestEachCaptureOfAChainRestoresItsOwnState(t *testing.T) {
	r := newRig(t)
	want := map[string]string{}
	vm := r.restore(t, template)
	for round := range 4 {
		state := sh(t, vm, mutate+digest)
		id := capture(t, vm, microvm.CaptureOptions{})
		want[id] = state
		if round == 1 { // go on from a restore, so that diffs of both kinds are stacked
			vm.Destroy()
			vm = r.restore(t, id)
		}
	}
	for id, state := range want {
		child := r.restore(t, id)
		if got := sh(t, child, digest); got != state {
			t.Errorf("capture %s restored %s, want %s", id, got, state)
		}
		child.Destroy()
	}
}

func TestWritesAfterARestoreStayInThatVM(t *testing.T) {
	r := newRig(t)
	parent := r.restore(t, template)
	want := sh(t, parent, mutate+digest)
	id := capture(t, parent, microvm.CaptureOptions{})
	a, b := r.restore(t, id), r.restore(t, id)
	if sh(t, a, mutate+digest) == want {
		t.Fatal("the mutation changed nothing")
	}
	// Freeing memory makes a VMM discard pages of the file that its siblings map too.
	sh(t, a, `rm /dev/shm/f; head -c 32M /dev/zero > /dev/shm/g; rm /dev/shm/g; echo 3 > /proc/sys/vm/drop_caches; sleep 3`)
	for name, vm := range map[string]*microvm.VM{"parent": parent, "sibling": b, "later sibling": r.restore(t, id)} {
		if got := sh(t, vm, digest); got != want {
			t.Errorf("the %s has %s, want %s", name, got, want)
		}
	}
}

func TestCaptureAfterAFailedOneIsComplete(t *testing.T) {
	r := newRig(t)
	vm := r.restore(t, template)
	want := sh(t, vm, mutate+digest)
	// The VMM has written its diff, and forgotten which pages were in it, when the commit is refused.
	if err := vm.Capture(t.Context(), "not an ID", microvm.CaptureOptions{}); err == nil {
		t.Fatal("the capture succeeded")
	}
	if got := sh(t, r.restore(t, capture(t, vm, microvm.CaptureOptions{})), digest); got != want {
		t.Errorf("restored %s, want %s", got, want)
	}
}

func TestDiskOnlyCaptureBootsWithUnsyncedWritesOnALargerDisk(t *testing.T) {
	r := newRig(t)
	vm := r.restore(t, template)
	bootID := sh(t, vm, `echo kept > /note; cat /proc/sys/kernel/random/boot_id`)
	larger := hostrpc.Machine{CPUs: 2, MemoryMiB: 320, DiskMiB: machine.DiskMiB + 2048}
	booted := r.boot(t, capture(t, vm, microvm.CaptureOptions{DiskOnly: true}), larger)
	got := strings.Fields(sh(t, booted, `cat /note /proc/sys/kernel/random/boot_id; nproc; df -m --output=size / | tail -1`))
	if got[0] != "kept" || got[1] == bootID || got[2] != "2" || must(strconv.Atoi(got[3]))(t) <= machine.DiskMiB {
		t.Errorf("got note, boot ID, CPUs and disk size %q; the first boot was %s", got, bootID)
	}
}

func TestAdoptedVMRunsOnAndIsCapturedWhole(t *testing.T) {
	r := newRig(t)
	old := r.restore(t, template)
	sh(t, old, mutate)
	capture(t, old, microvm.CaptureOptions{})
	want := sh(t, old, mutate+digest)
	// As if hostd had died in a pause, with the vCPUs stopped.
	capture(t, old, microvm.CaptureOptions{Final: func() error { return nil }})
	old.Abandon()

	harness.Eventually(t, func() error {
		if entries := must(os.ReadDir(filepath.Join(r.maker.Dir, "slots")))(t); len(entries) != 1 {
			return fmt.Errorf("%d slots", len(entries))
		}
		return nil
	})
	slots := must(r.maker.Recover(t.Context(), func(name string) bool { return name == old.Slot() }))(t)
	if slots[old.Slot()] == nil {
		t.Fatal("the VM was not recovered")
	}
	vm := r.host.Adopt(slots[old.Slot()], old.Meta)
	defer vm.Destroy()
	vm.Resume(t.Context())
	if got := sh(t, vm, digest); got != want {
		t.Fatalf("the adopted guest has %s, want %s", got, want)
	}
	want = sh(t, vm, mutate+digest)
	if got := sh(t, r.restore(t, capture(t, vm, microvm.CaptureOptions{})), digest); got != want {
		t.Errorf("restored %s, want %s", got, want)
	}
}

func TestEndOfAVMSaysWhyAndWhoseFaultItWas(t *testing.T) {
	r := newRig(t)
	inGuest := func(script string) func(*microvm.VM) {
		return func(vm *microvm.VM) {
			if s, err := vm.Envd().Start(t.Context(), envd.Command{Cmd: "/bin/sh", Args: []string{"-c", script}, User: "root"}); err == nil {
				t.Cleanup(func() { s.Close() })
			}
		}
	}
	for _, c := range []struct {
		name   string
		end    func(*microvm.VM)
		cause  hostrpc.Cause
		reason string
	}{
		{"panic", inGuest("sleep 1; echo c > /proc/sysrq-trigger"), hostrpc.WorkloadFault, "guest: Kernel panic - not syncing: sysrq triggered crash"},
		{"reboot", inGuest("sleep 1; echo b > /proc/sysrq-trigger"), hostrpc.WorkloadFault, "the guest shut down or rebooted"},
		{"power-off", inGuest("sleep 1; echo o > /proc/sysrq-trigger"), hostrpc.WorkloadFault, "the guest shut down or rebooted"},
		{"killed", func(vm *microvm.VM) { _ = syscall.Kill(r.pid(t, vm), syscall.SIGKILL) }, hostrpc.PlatformFault, "the VMM was killed by SIGKILL"},
	} {
		vm := r.restore(t, template)
		c.end(vm)
		if end := ending(t, vm); end.Cause != c.cause || !strings.HasPrefix(end.Reason, c.reason) {
			t.Errorf("%s: got %s, %q; want %s, %q", c.name, end.Cause, end.Reason, c.cause, c.reason)
		}
	}
}

func TestDestroyLeavesNothing(t *testing.T) {
	r := newRig(t)
	vm := r.restore(t, template)
	paths := []string{
		fmt.Sprintf("/proc/%d", r.pid(t, vm)),
		filepath.Join(r.maker.Dir, "slots", vm.Slot()),
		filepath.Join(r.maker.Files.Path(vm.Slot()), storageapi.MemoryFile),
	}
	for _, path := range paths {
		must(os.Stat(path))(t)
	}
	vm.Destroy()
	harness.Eventually(t, func() error {
		for _, path := range paths {
			if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
				return fmt.Errorf("%s is still there", path)
			}
		}
		return nil
	})
}
