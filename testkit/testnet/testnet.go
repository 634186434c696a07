// Package testnet confines a test binary to a small world of its own.
//
// The tests run in new network, mount and PID namespaces. Their only route leads to a second
// namespace that plays the internet, and has no route further. When the binary ends, however it
// ends, the kernel removes every process, mount and link that the tests made.
package testnet

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// These variables pass from one stage of Run to the next.
const (
	stageVariable = "WARREN_TEST_STAGE"
	dirVariable   = "WARREN_TEST_DIR"
)

// Run calls run, usually m.Run, inside the namespaces, and returns the exit code for TestMain.
// It executes the binary again, so it must come first. Without root it just calls run, and
// Require skips the tests that need the namespaces.
func Run(run func() int) int {
	var code int
	var err error
	switch stage := os.Getenv(stageVariable); {
	case stage == "tests" || os.Geteuid() != 0:
		if stage == "tests" && os.Getppid() == 1 {
			err = startInternet()
		}
		if err == nil {
			code = run()
		}
	case stage == "init":
		code, err = runInit()
	default:
		code, err = runOutside()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "testnet:", err)
		return 1
	}
	return code
}

// Require skips a test that is not root. It fails one whose TestMain does not call Run.
func Require(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("needs root, to make namespaces")
	}
	if os.Getenv(stageVariable) != "tests" {
		t.Fatal("TestMain must call harness.Main or testnet.Run")
	}
}

// Dir returns a directory with a short path, fit for Unix sockets, that any user may pass through.
// It is removed once all processes and mounts are gone.
func Dir() string { return os.Getenv(dirVariable) }

// CgroupParent returns a relative cgroup path. It is removed, with all beneath it, after the tests.
func CgroupParent() string { return filepath.Base(Dir()) }

// runOutside runs the init stage in new namespaces, and then removes what they do not contain.
func runOutside() (int, error) {
	dir, err := os.MkdirTemp("", "wt")
	if err != nil {
		return 0, err
	}
	defer func() {
		removeCgroups(filepath.Base(dir))
		releaseSlots(dir)
		_ = os.RemoveAll(dir)
	}()
	if err := os.Chmod(dir, 0o755); err != nil {
		return 0, err
	}
	runtime.LockOSThread() // Pdeathsig follows the thread
	cmd, err := startStage(append(cleanEnv(), stageVariable+"=init", dirVariable+"="+dir), &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
		Pdeathsig:  unix.SIGKILL,
	})
	if err != nil {
		return 0, err
	}
	err = cmd.Wait()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return max(exit.ExitCode(), 1), nil
	}
	return 0, err
}

// runInit is PID 1. It runs the tests, and reaps the VMMs that outlive their hostd.
func runInit() (int, error) {
	if os.Getpid() != 1 {
		return 0, errors.New(stageVariable + " is not for users to set")
	}
	if err := mountAll(); err != nil {
		return 0, err
	}
	cmd, err := startStage(append(os.Environ(), stageVariable+"=tests"), nil)
	if err != nil {
		return 0, err
	}
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, 0, nil)
		switch {
		case err != nil && !errors.Is(err, unix.EINTR):
			return 0, fmt.Errorf("wait for the tests: %w", err)
		case pid == cmd.Process.Pid && status.Exited():
			return status.ExitStatus(), nil
		case pid == cmd.Process.Pid:
			return 0, fmt.Errorf("the tests ended by a signal: %s", status.Signal())
		}
	}
}

func mountAll() error {
	// Cut off from the machine's mounts, and then shared, as they are under systemd.
	for _, propagation := range []uintptr{unix.MS_PRIVATE, unix.MS_SHARED} {
		if err := unix.Mount("", "/", "", unix.MS_REC|propagation, ""); err != nil {
			return fmt.Errorf("detach the mounts: %w", err)
		}
	}
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return fmt.Errorf("mount /proc: %w", err)
	}
	resolvers := filepath.Join(Dir(), "resolv.conf")
	if err := os.WriteFile(resolvers, []byte("nameserver "+DNSIP+"\n"), 0o644); err != nil {
		return err
	}
	if err := unix.Mount(resolvers, "/etc/resolv.conf", "", unix.MS_BIND, ""); err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("replace /etc/resolv.conf: %w", err)
	}
	return nil
}

// startStage executes this binary again, and passes on the signals that end a test run.
func startStage(env []string, attr *syscall.SysProcAttr) (*exec.Cmd, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(self, os.Args[1:]...)
	cmd.Env, cmd.SysProcAttr = env, attr
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT, unix.SIGHUP)
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("run the tests in new namespaces: %w", err)
	}
	go func() { // for as long as the process
		for s := range signals {
			_ = cmd.Process.Signal(s)
		}
	}()
	return cmd, nil
}

// cleanEnv drops the developer's own clusters, credentials and proxies.
func cleanEnv() []string {
	env := slices.DeleteFunc(os.Environ(), func(pair string) bool {
		name, _, _ := strings.Cut(pair, "=")
		if strings.HasPrefix(name, "WARREN_") {
			return !strings.HasPrefix(name, "WARREN_TEST_") && name != "WARREN_ASSETS_DIR" && name != "WARREN_KERNEL"
		}
		return strings.HasPrefix(name, "E2B_") || strings.HasPrefix(name, "AWS_") || strings.HasSuffix(strings.ToUpper(name), "_PROXY")
	})
	return append(env, "AWS_EC2_METADATA_DISABLED=true", "CHECKPOINT_DISABLE=1", "GOPROXY=off")
}

// Cgroups lists, in every hierarchy, the cgroups called name and those beneath them.
func Cgroups(name string) []string {
	var found []string
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.IsDir() && strings.Contains(path+"/", "/"+name+"/") {
			found = append(found, path)
		}
		return nil
	})
	return found
}

func removeCgroups(name string) {
	for _, dir := range slices.Backward(Cgroups(name)) {
		_ = unix.Rmdir(dir)
	}
}

// releaseSlots removes the claims of hostds that were killed. All hostds of a machine share these,
// so that test binaries that run side by side get different uids.
func releaseSlots(dir string) {
	claims, _ := filepath.Glob("/run/warren/slots/*")
	for _, claim := range claims {
		if target, err := os.Readlink(claim); err == nil && strings.HasPrefix(target, dir+"/") {
			_ = os.Remove(claim)
		}
	}
}
