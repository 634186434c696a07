package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
)

// openDevices returns the flags with which a process has each block device open, by its name.
func openDevices(t *testing.T, pid int) map[string]int64 {
	t.Helper()
	paths, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	must(t, err)
	flags := map[string]int64{}
	for _, path := range paths {
		var st unix.Stat_t
		if unix.Stat(path, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFBLK {
			continue
		}
		name, err := os.Readlink(fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(st.Rdev), unix.Minor(st.Rdev)))
		must(t, err)
		info, err := os.ReadFile(strings.Replace(path, "/fd/", "/fdinfo/", 1))
		must(t, err)
		_, rest, _ := strings.Cut(string(info), "flags:")
		flags[filepath.Base(name)], err = strconv.ParseInt(strings.Fields(rest)[0], 8, 64)
		must(t, err)
	}
	return flags
}

func TestUblkDrivesLastThroughPausesAndDeaths(t *testing.T) {
	if !harness.Lab() {
		t.Skip("only the lab runs this, since it loads a kernel module")
	}
	must(t, exec.Command("modprobe", "ublk_drv").Run())
	t.Cleanup(func() { // or --block auto could move the other tests to ublk
		harness.Eventually(t, func() error { return exec.Command("modprobe", "-r", "ublk_drv").Run() })
	})
	d := harness.Start(t, harness.Options{Args: []string{"--block", "ublk"}})
	sb := d.Create(t, client.CreateSandboxRequest{Template: "base"})
	device := func() (name string) {
		t.Helper()
		open := openDevices(t, vmmOf(t, d, sb).PID)
		for only, flags := range open {
			if len(open) == 1 && strings.HasPrefix(only, "ublkb") && flags&unix.O_DIRECT != 0 {
				return only
			}
		}
		t.Fatalf("the VMM has the block devices %v, and should have one of ublk with O_DIRECT", open)
		return ""
	}
	// Both go past the guest's page cache, and nothing syncs.
	const write = "head -c 1M /dev/urandom >/dev/shm/new; cat /dev/shm/new >>/dev/shm/all; dd if=/dev/shm/new of=all bs=1M oflag=direct,append conv=notrunc status=none"
	const check = "dd if=all bs=1M iflag=direct status=none | cmp - /dev/shm/all && stat -c %s all"
	pauseAndResume := func(between func()) {
		t.Helper()
		_, err := d.Client.Pause(harness.Context(t), sb.ID, client.PauseRequest{})
		must(t, err)
		between()
		harness.Eventually(t, func() error {
			_, err := d.Client.Resume(harness.Context(t), sb.ID, client.ResumeRequest{TimeoutSeconds: 3600})
			return err
		})
	}
	device()
	sb.Sh(t, write)
	pauseAndResume(func() {})
	wantEqual(t, "after a pause", sb.Sh(t, check), "1048576")

	before := device()
	d.Kill(t, harness.Hostd)
	harness.Eventually(t, func() error { return sb.Agent.Health(harness.Context(t)) })
	wantEqual(t, "the device after hostd's restart", device(), before)
	sb.Sh(t, write)

	other := d.Create(t, client.CreateSandboxRequest{Template: "base"})
	_, err := other.Agent.Start(harness.Context(t), harness.Script("", "while dd if=/dev/zero of=busy bs=64K count=1000 oflag=direct; do :; done"))
	must(t, err)
	pauseAndResume(func() {
		left, err := filepath.Glob("/sys/class/ublk-char/*")
		must(t, err)
		vmm := vmmOf(t, d, other)
		d.Kill(t, harness.Volumes)
		harness.Eventually(t, func() error {
			for _, path := range append(left, fmt.Sprint("/proc/", vmm.PID)) {
				if _, err := os.Stat(path); err == nil {
					return fmt.Errorf("%s outlives its storage server", path)
				}
			}
			return nil
		})
	})
	wantEqual(t, "after the deaths", sb.Sh(t, check), "2097152")

	sb.Delete(t)
	d.Stop(t)
	left, err := filepath.Glob("/sys/class/ublk-char/*")
	must(t, err)
	wantEqual(t, "devices left", strings.Join(left, " "), "")
}
