//go:build linux

package main

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/testkit/testsize"
)

func wantParts(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

func TestEveryCommandRunsAndTheFirstFailureIsTheStatus(t *testing.T) {
	sh := func(name, script string, limit time.Duration) command {
		return command{Name: name, Args: []string{"/bin/sh", "-c", script}, Limit: limit}
	}
	p := plan{Env: []string{"WORD=hello"}, Commands: []command{
		sh("a", "exit 3", time.Minute), sh("b", "echo $WORD >&2", time.Minute), sh("c", "exec sleep 600", 10*time.Millisecond),
	}}
	var output strings.Builder
	if status := p.run(&output); status != 3 {
		t.Errorf("got status %d, want 3", status)
	}
	wantParts(t, output.String(), "FAIL\ta", "hello\nok  \tb", "FAIL\tc", "still running")
}

func TestLabThatEndsWithoutAStatusFails(t *testing.T) {
	for _, c := range []struct {
		script  string
		silence time.Duration
		want    []string
	}{
		{"echo {}; seq 100000 >&2; echo Kernel panic >&2", time.Minute, []string{"stopped before", "100000\nKernel panic"}},
		{"exec sleep 600", 50 * time.Millisecond, []string{"hung"}},
	} {
		cmd := exec.Command("/bin/sh", "-c", c.script)
		cmd.SysProcAttr = &syscall.SysProcAttr{}
		_, err := watcher{output: new(strings.Builder), silence: c.silence}.watch(t.Context(), cmd)
		if err == nil {
			t.Fatalf("%s: no error", c.script)
		}
		wantParts(t, err.Error(), c.want...)
	}
}

// TestLab runs the whole program. Its machines take some 10 s each.
func TestLab(t *testing.T) {
	testsize.OnlyFull(t, "it boots the lab")
	assets := os.Getenv("WARREN_ASSETS_DIR")
	if assets == "" {
		assets = assetdir.Default
	}
	if err := (options{where: "vm", count: 1, cpus: 1, timeout: 1, memoryMiB: 512, assetsDir: assets}).check(); err != nil {
		t.Skip(err)
	}
	lab := filepath.Join(t.TempDir(), "lab")
	if _, err := goTool(t.Context(), "build", "-buildvcs=false", "-o", lab, "."); err != nil {
		t.Fatal(err)
	}
	const offline = `echo "links: $(ip -br link | cut -d' ' -f1 | xargs), routes: $(ip route | wc -l)."; `
	for _, c := range []struct {
		name   string
		args   []string
		status int
		want   []string
	}{
		{"has KVM", []string{"-where=vm", "-v", "../../internal/machine/kvm", "../../internal/machine/emulation"}, 0,
			[]string{"PASS: TestTheLabHasUsableKVM", "PASS: TestActiveInTheLab"}},
		{"delivers all output and the status", []string{"-where=vm", "-sh", offline + "seq 200000; exit 7"}, 7,
			[]string{"links: lo, routes: 0.", "\n199999\n200000\n"}},
		{"reports a kernel panic", []string{"-where=vm", "-sh", "echo c >/proc/sysrq-trigger"}, labFailure,
			[]string{"Kernel panic"}},
		{"is offline on the host too", []string{"-where=host", "-sh", offline + "exit 7"}, 7,
			[]string{"links: lo, routes: 0."}},
	} {
		t.Run(c.name, func(t *testing.T) {
			scratch := t.TempDir()
			cmd := exec.CommandContext(t.Context(), lab, c.args...)
			cmd.Env = append(os.Environ(), "TMPDIR="+scratch)
			output, err := cmd.CombinedOutput()
			if _, exited := errors.AsType[*exec.ExitError](err); (err != nil && !exited) || cmd.ProcessState.ExitCode() != c.status {
				t.Errorf("got %v, want status %d", err, c.status)
			}
			wantParts(t, string(output), c.want...)
			if left, _ := os.ReadDir(scratch); len(left) > 0 {
				t.Errorf("it left %v", left)
			}
		})
	}
}
