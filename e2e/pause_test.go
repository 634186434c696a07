package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/envd"
	"github.com/warren-vm/warren/internal/harness"
	"github.com/warren-vm/warren/internal/harness/testsize"
)

// rounds changes, pauses and resumes a keeper, with no wait between the calls. Each change checks
// all that came before it.
func rounds(t *testing.T, k *keeper, n int, beforePause func(round int)) {
	t.Helper()
	for round := range n {
		k.change(t)
		beforePause(round)
		k.pause(t, client.PauseRequest{})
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
	rounds(t, k, testsize.Pick(6, 200), func(round int) {
		if round%25 == 2 {
			freeToBalloon(t, k)
		}
	})
}

func TestStateAbove4GiBSurvivesRoundsOfPauseAndResume(t *testing.T) {
	if !testsize.Asked() {
		t.Skip("a guest of 4 GiB is slow to boot; WARREN_TEST_FULL=1 runs this")
	}
	d := harness.Shared(t)
	k := newKeeper(t, d, client.CreateSandboxRequest{Template: d.Build(t, keeperSpec("large", 4096)).ID})
	rounds(t, k, testsize.Pick(4, 200), func(int) {})
	_, text := k.Get(t, keeperPort, "/highest")
	if highest, _ := strconv.ParseInt(text, 10, 64); highest < 4<<30 {
		t.Errorf("the keeper's memory ends at %s, so the second region was not tested", text)
	}
}

func TestStateInHostSwapSurvivesRoundsOfPauseAndResume(t *testing.T) {
	if !harness.Lab() {
		t.Skip("needs swap and cgroup v2, which the lab has")
	}
	k := newKeeper(t, harness.Shared(t), client.CreateSandboxRequest{})
	rounds(t, k, 4, func(int) {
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
