package bench

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"github.com/vishvananda/netlink"

	"github.com/warren-vm/warren/internal/unixsocket"
)

// outerNamespace holds, in the inner process, the network namespace of the outer one.
const outerNamespace = "WARREN_BENCH_OUTER_NETNS"

// CheckMachine says why this process can run no benchmark.
func CheckMachine() error {
	if os.Geteuid() != 0 {
		return errors.New("a benchmark starts VMs, and needs root; run it with sudo")
	}
	return nil
}

// Isolate keeps a benchmark off the machine's network and mounts. At first it runs this program
// again, with the same arguments and streams, in new namespaces, and returns that process's exit
// code once it has ended. In that process it brings up loopback and returns inside.
func Isolate(ctx context.Context) (inside bool, exitCode int, err error) {
	if err := CheckMachine(); err != nil {
		return false, 0, err
	}
	current, err := os.Readlink("/proc/self/ns/net")
	if err != nil {
		return false, 0, err
	}
	if outer := os.Getenv(outerNamespace); outer != "" && outer != current {
		return true, 0, netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
	}
	self, err := os.Executable()
	if err != nil {
		return false, 0, err
	}

	runtime.LockOSThread() // for Pdeathsig
	defer runtime.UnlockOSThread()
	cmd := exec.CommandContext(ctx, self, os.Args[1:]...)
	cmd.Env = append(os.Environ(), outerNamespace+"="+current)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGTERM}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	if err := cmd.Run(); cmd.ProcessState == nil || !cmd.ProcessState.Exited() {
		return false, 0, fmt.Errorf("run the benchmark in namespaces of its own: %w", err)
	}
	return false, cmd.ProcessState.ExitCode(), nil
}

func unixTransport(socket string) http.RoundTripper { return unixsocket.Transport(socket) }
