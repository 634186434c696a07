package e2e

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

// roundCount is the full count, unless the sizes are small. In the lab, WARREN_TEST_LAB_ROUNDS raises those.
func roundCount(t *testing.T, small, full int) int {
	text := os.Getenv("WARREN_TEST_LAB_ROUNDS")
	if text == "" || !harness.Lab() {
		return testsize.Pick(small, full)
	}
	n, err := strconv.Atoi(text)
	must(t, err)
	return n
}

// rounds changes, frees, pauses and resumes a keeper, with no wait between the calls. Each change checks
// all that came before it. Some rounds have a checkpoint too, so that the pause is not the VM's first capture.
func rounds(t *testing.T, k *keeper, n int, beforePause func(round int)) {
	t.Helper()
	for round := range n {
		k.expect(t, "/free/2")
		if round%5 == 1 {
			k.change(t)
			must(t, k.dev.Client.DeleteSnapshot(harness.Context(t), k.snapshot(t, client.CreateSnapshotRequest{}).ID))
		}
		k.change(t)
		if round%25 == 2 {
			freeToBalloon(t, k)
		}
		beforePause(round)
		k.pause(t, client.PauseRequest{Quick: true})
		k.resume(t)
		if round%10 == 9 {
			k.check(t)
		}
	}
	k.check(t)
	t.Logf("%d rounds", n)
}

// statusKiB returns a figure of /proc/PID/status.
func statusKiB(t *testing.T, pid int, field string) int {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	must(t, err)
	_, rest, _ := strings.Cut(string(status), field+":")
	kib, err := strconv.Atoi(strings.Fields(rest)[0])
	must(t, err)
	return kib
}

// freeToBalloon has the guest use and free memory, and waits until the host has got it back.
func freeToBalloon(t *testing.T, k *keeper) {
	t.Helper()
	const mib = 64
	vmm := vmmOf(t, k.dev, k.Sandbox)
	before := statusKiB(t, vmm.PID, "RssAnon")
	k.expect(t, fmt.Sprint("/free/", mib))
	harness.Eventually(t, func() error {
		if grown := statusKiB(t, vmm.PID, "RssAnon") - before; grown > mib<<10/2 {
			return fmt.Errorf("the VMM still has %d KiB more", grown)
		}
		return nil
	})
}

func TestStateSurvivesRoundsOfPauseAndResume(t *testing.T) {
	k := newKeeper(t, harness.Shared(t), client.CreateSandboxRequest{})
	rounds(t, k, roundCount(t, 6, 200), func(int) {})
}

// refuseCommits makes the host fail each capture at its last step, when the VMM has handed over its pages.
func refuseCommits(t *testing.T, d *harness.Dev) (undo func()) {
	t.Helper()
	const immutable = 0x10
	dir, err := os.Open(filepath.Join(d.DataDir, "host", "volumes", "captures"))
	must(t, err)
	flags, err := unix.IoctlGetUint32(int(dir.Fd()), unix.FS_IOC_GETFLAGS)
	if err == nil {
		err = unix.IoctlSetPointerInt(int(dir.Fd()), unix.FS_IOC_SETFLAGS, int(flags|immutable))
	}
	if err != nil {
		t.Skipf("needs a file system on which a directory can be made immutable: %v", err)
	}
	return func() { must(t, unix.IoctlSetPointerInt(int(dir.Fd()), unix.FS_IOC_SETFLAGS, int(flags)), dir.Close()) }
}

func TestStateSurvivesRoundsOfPauseAndResumeAfterFailedCaptures(t *testing.T) {
	k := newKeeper(t, harness.Shared(t), client.CreateSandboxRequest{})
	rounds(t, k, roundCount(t, 2, 200), func(round int) {
		undo := refuseCommits(t, k.dev)
		var err error
		if round%2 == 0 {
			_, err = k.dev.Client.CreateSnapshot(harness.Context(t), k.ID, client.CreateSnapshotRequest{})
		} else {
			_, err = k.dev.Client.Pause(harness.Context(t), k.ID, client.PauseRequest{})
		}
		if undo(); err == nil {
			t.Fatal("the capture succeeded")
		}
	})
}

func TestStateAbove4GiBSurvivesRoundsOfPauseAndResume(t *testing.T) {
	if !testsize.Asked() {
		t.Skip("a guest of 4 GiB is slow to boot; WARREN_TEST_FULL=1 runs this")
	}
	d := harness.Shared(t)
	k := newKeeper(t, d, client.CreateSandboxRequest{Template: lastingTemplate(t, d, keeperSpec("large", 4096)).ID})
	rounds(t, k, roundCount(t, 4, 200), func(int) {})
	_, text := k.Get(t, keeperPort, "/highest")
	if highest, _ := strconv.ParseInt(text, 10, 64); highest < 4<<30 {
		t.Errorf("the keeper's memory ends at %s, so the second region was not tested", text)
	}
}

func TestStateSurvivesMoreHolesThanTheDefaultLimitOfMappings(t *testing.T) {
	if harness.VMM() != "firecracker" || !testsize.Asked() {
		t.Skip("only Firecracker maps each freed range anew, and it takes minutes; WARREN_TEST_FULL=1 runs this in the lab")
	}
	const defaultLimit = 65530
	d := harness.Shared(t)
	k := newKeeper(t, d, client.CreateSandboxRequest{Template: lastingTemplate(t, d, keeperSpec("large", 4096)).ID, TimeoutSeconds: 3600})
	maps := fmt.Sprintf("/proc/%d/maps", vmmOf(t, d, k.Sandbox).PID)
	for range 10 {
		k.expect(t, "/hold/128")
	}
	k.expect(t, "/fragment")
	harness.Eventually(t, func() error {
		text, err := os.ReadFile(maps)
		if must(t, err); bytes.Count(text, []byte("\n")) <= defaultLimit+1000 {
			return fmt.Errorf("the VMM has %d mappings", bytes.Count(text, []byte("\n")))
		}
		return nil
	})
	k.snapshot(t, client.CreateSnapshotRequest{})
	rounds(t, k, 1, func(int) {})
	_, text := k.Get(t, keeperPort, "/fragments")
	if right, all, _ := strings.Cut(text, " "); right != all || all != "40960" {
		t.Errorf("%s of %s pages between the holes are right", right, all)
	}
}

func TestStateInHostSwapSurvivesRoundsOfPauseAndResume(t *testing.T) {
	if !harness.Lab() {
		t.Skip("needs swap and cgroup v2, which the lab has")
	}
	k := newKeeper(t, harness.Shared(t), client.CreateSandboxRequest{})
	rounds(t, k, roundCount(t, 4, 200), func(int) {
		vmm := vmmOf(t, k.dev, k.Sandbox)
		harness.Eventually(t, func() error {
			// It gives EAGAIN when there is less to reclaim, on which an os.File would wait for ever.
			fd, err := syscall.Open(filepath.Join(vmm.Cgroups[0], "memory.reclaim"), syscall.O_WRONLY|syscall.O_CLOEXEC, 0)
			must(t, err)
			_, _ = syscall.Write(fd, []byte("1G"))
			must(t, syscall.Close(fd))
			if swapped := statusKiB(t, vmm.PID, "VmSwap"); swapped < 512 {
				return fmt.Errorf("only %d KiB of the VMM are in swap", swapped)
			}
			return nil
		})
	})
}

func TestPauseFreesTheHostAndKeepsTerminalsAndSettings(t *testing.T) {
	d := harness.Shared(t)
	k := newKeeper(t, d, client.CreateSandboxRequest{Env: map[string]string{"MINE": "a b"}, Metadata: map[string]string{"k": "v"}})
	terminal, err := k.Agent.Start(harness.Context(t), envd.Command{
		Cmd: "/bin/sh", Args: []string{"-c", `stty -echo; touch /tmp/up; read a; read b; echo "$a and $b"`}, PTY: &envd.Size{Cols: 80, Rows: 24},
	})
	must(t, err)
	defer terminal.Close()
	k.Sh(t, "until [ -e /tmp/up ]; do sleep 0.1; done; echo unsynced > ~/note")
	must(t, k.Agent.SendInput(harness.Context(t), terminal.PID, []byte("before\n")))
	vmm := vmmOf(t, d, k.Sandbox)

	k.pause(t, client.PauseRequest{})
	harness.Eventually(t, func() error {
		for _, path := range append(vmm.Cgroups, fmt.Sprint("/proc/", vmm.PID)) {
			if _, err := os.Stat(path); err == nil {
				return fmt.Errorf("%s is still there", path)
			}
		}
		return nil
	})
	time.Sleep(2 * time.Second) // a clock that stood still is then off by more than the slack below
	k.resume(t)

	wantHostTime(t, k.Sandbox)
	wantEqual(t, "the note and the variable", k.Sh(t, `cat ~/note; echo "$MINE"`), "unsynced\na b")
	now := k.record(t)
	wantEqual(t, "the metadata", now.Metadata["k"], "v")
	wantEqual(t, "the token", now.AccessToken, k.AccessToken)
	again, err := k.Agent.Connect(harness.Context(t), envd.Selector{PID: terminal.PID})
	must(t, err)
	must(t, k.Agent.SendInput(harness.Context(t), terminal.PID, []byte("after\n")))
	var out strings.Builder
	_, err = again.Wait(&out, &out)
	must(t, err)
	wantEqual(t, "the terminal's output", strings.TrimSpace(out.String()), "before and after")
}

func TestDiskOnlyPauseKeepsFilesAndBoots(t *testing.T) {
	k := newKeeper(t, harness.Shared(t), client.CreateSandboxRequest{Env: map[string]string{"MINE": "yes"}})
	const show = `cat ~/note; echo $MINE $USER; ls /dev/shm; cat /proc/sys/kernel/random/boot_id`
	before := strings.Fields(k.Sh(t, "echo unsynced > ~/note; touch /dev/shm/volatile; "+show))
	k.pause(t, client.PauseRequest{DiskOnly: true})
	k.resume(t)
	after := strings.Fields(k.Sh(t, show))
	if len(after) != 4 || strings.Join(after[:3], " ") != "unsynced yes user" || after[3] == before[4] {
		t.Errorf("before the pause %q, and after it %q", before, after)
	}
}

func TestDeadlinePausesAndTrafficResumes(t *testing.T) {
	d := harness.Shared(t)
	k := newKeeper(t, d, client.CreateSandboxRequest{AutoPause: true, AutoResume: true})
	k.change(t)
	_, err := d.Client.SetTimeout(harness.Context(t), k.ID, client.TimeoutRequest{TimeoutSeconds: 1})
	must(t, err)
	k.awaitState(t, client.SandboxPaused)
	k.change(t)
	wantEqual(t, "the state", k.record(t).State, client.SandboxRunning)
}
