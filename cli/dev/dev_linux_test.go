package dev_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/cli/dev"
	"github.com/warren-vm/warren/internal/machine/kvm"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestMain(m *testing.M) {
	if os.Getenv("DEV_TEST_FAKE") != "" {
		if err := fake(os.Args[1:]); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		os.Exit(0)
	}
	for name, value := range map[string]string{
		"DEV_TEST_FAKE": "1", "WARREN_LISTEN": "leaked", "WARREN_DNS": "passed", "GORACE": "atexit_sleep_ms=0",
	} {
		if err := os.Setenv(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

func config(dir string) dev.Config {
	self, err := os.Executable()
	if err != nil {
		panic(err)
	}
	return dev.Config{DataDir: dir, Listen: "127.0.0.1:0", Warren: self, Hostd: self}
}

// start returns a cluster that is ready, and a function that closes it at most once.
func start(t *testing.T, cfg dev.Config) (*dev.Cluster, func()) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	c, err := dev.Start(ctx, cfg)
	if err != nil {
		t.Fatal(err)
	}
	stop := sync.OnceFunc(func() {
		if err := c.Close(); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(stop)
	if err := c.WaitReady(ctx); err != nil {
		t.Fatal(err)
	}
	return c, stop
}

func events(dir, containing string) []string {
	data, _ := os.ReadFile(filepath.Join(dir, "events"))
	return slices.DeleteFunc(strings.Split(strings.TrimSpace(string(data)), "\n"), func(line string) bool {
		return !strings.Contains(line, containing)
	})
}

func pids(dir string) (pids map[string]int) {
	data, _ := os.ReadFile(filepath.Join(dir, "pids.json"))
	_ = json.Unmarshal(data, &pids)
	return pids
}

func TestHostdIsToldToEmulateOnlyWithoutKVM(t *testing.T) {
	t.Parallel()
	for flag, want := range map[string]bool{"": !kvm.Probe().RunsLinux(false), "auto": !kvm.Probe().RunsLinux(false), "firecracker": false} {
		cfg := config(t.TempDir())
		cfg.HostFlags = map[string]string{"vmm": flag}
		start(t, cfg)
		if got := events(cfg.DataDir, "hostd started")[0]; strings.Contains(got, "--vmm=qemu") != want {
			t.Errorf("with --vmm=%s: %s", flag, got)
		}
	}
}

func TestChildrenAreWiredTogetherAndStoppedInOrder(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	var log bytes.Buffer
	cfg := config(dir)
	cfg.Log, cfg.HostFlags = &log, map[string]string{"vmm": "qemu", "allow-registry": "10.0.0.5"}
	c, stop := start(t, cfg)

	want := strings.ReplaceAll(`hostd started --data-dir D/host --server 127.0.0.1:4242 --listen 127.0.0.1:0 `+
		`--join-token-file D/server/join.token --store D/store --allow-registry=127.0.0.0/8,::1,10.0.0.5 --vmm=qemu; listen="" dns="passed"`, "D/", dir+"/")
	if got := events(dir, "hostd started"); !slices.Equal(got, []string{want}) {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	ensure.Eventually(t, "three process IDs", func() bool { return len(pids(dir)) == 3 })
	children := pids(dir)
	for name, pid := range children {
		if group, err := syscall.Getpgid(pid); err != nil || group != pid {
			t.Errorf("%s (%d) is in process group %d, %v", name, pid, group, err)
		}
	}

	if err := c.PauseAll(t.Context()); err != nil {
		t.Fatal(err)
	}
	stop()
	order := []string{"server paused with e2b_00", "hostd got user defined signal 1", "volumes got terminated", "server got terminated"}
	if got := events(dir, "")[3:]; !slices.Equal(got, order) {
		t.Errorf("got  %q\nwant %q", got, order)
	}
	for name, pid := range children {
		if syscall.Kill(pid, 0) == nil {
			t.Errorf("%s still runs", name)
		}
		if !strings.Contains(log.String(), fmt.Sprintf("%-7s | goodbye from %[1]s\n", name)) {
			t.Errorf("the log lacks the last line of %s:\n%s", name, &log)
		}
	}
}

func TestAChildThatDiesComesBackAtTheSameAddresses(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	c, _ := start(t, config(dir))
	ensure.Eventually(t, "three process IDs", func() bool { return len(pids(dir)) == 3 })
	for name, pid := range pids(dir) {
		if err := syscall.Kill(pid, syscall.SIGKILL); err != nil {
			t.Fatal(err)
		}
		ensure.Eventually(t, name+" to restart", func() bool { return pids(dir)[name] != pid && len(events(dir, name+" started")) == 2 })
	}
	if err := c.Client.Health(t.Context()); err != nil {
		t.Error(err)
	}
	if got := events(dir, "server started")[1]; !strings.Contains(got, "--cluster-listen 127.0.0.1:4242") {
		t.Errorf("got %s", got)
	}
}

func TestAChildThatCannotStartFailsWithItsOwnError(t *testing.T) {
	t.Parallel()
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	cfg := config(t.TempDir())
	cfg.Listen = taken.Addr().String()
	if _, err := dev.Start(t.Context(), cfg); err == nil || !strings.Contains(err.Error(), "address already in use") {
		t.Errorf("with the port taken: got %v", err)
	}

	cfg.Listen, cfg.HostFlags = "127.0.0.1:0", map[string]string{"vmm": "broken"}
	c, err := dev.Start(t.Context(), cfg)
	if err != nil {
		t.Fatal(err)
	}
	if err := c.WaitReady(t.Context()); err == nil || !strings.Contains(err.Error(), "run `warren setup`") {
		t.Errorf("with no assets: got %v", err)
	}
	if err := c.Close(); err != nil {
		t.Error(err)
	}
}

func TestADataDirectoryHasOneSupervisor(t *testing.T) {
	t.Parallel()
	cfg := config(t.TempDir())
	c, _ := start(t, cfg)
	if _, err := dev.Start(t.Context(), cfg); err == nil || !strings.Contains(err.Error(), "another `warren dev`") {
		t.Errorf("got %v", err)
	}
	if access, err := dev.ReadAccess(cfg.DataDir); err != nil || *access.Endpoint != *c.Access.Endpoint {
		t.Errorf("the refused start disturbed the first: %v, %v", access, err)
	}
}

func TestChildrenOfAKilledSupervisorExitAndTheNextOneStarts(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	supervisor := exec.CommandContext(t.Context(), config(dir).Warren, "supervisor", dir)
	if err := supervisor.Start(); err != nil {
		t.Fatal(err)
	}
	ensure.Eventually(t, "the children", func() bool { return len(events(dir, " started ")) == 3 && len(pids(dir)) == 3 })
	if err := supervisor.Process.Kill(); err != nil {
		t.Fatal(err)
	}
	_ = supervisor.Wait()

	start(t, config(dir))
	got := slices.Sorted(slices.Values(events(dir, "")[3:6]))
	if want := []string{"hostd got user defined signal 1", "server got terminated", "volumes got terminated"}; !slices.Equal(got, want) {
		t.Errorf("before any new child started: got %q, want %q", got, want)
	}
}
