// Package systemd makes the image's systemd the guest's first process.
//
// systemd runs only as PID 1, and systemctl works only in its PID namespace. So the agent that booted the guest starts its
// own program again, as its successor, and then executes systemd. The successor serves hostd from then on.
package systemd

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agent/boot"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

const (
	// successorName begins with @ because systemd spares such processes at a shutdown. It would otherwise wait for the agent.
	successorName = "@warren-guest"
	// hookName is the name under which the agent's unit runs the agent's program.
	hookName = "warren-hook"
	// releaseFD is the successor's end of a pipe. PID 1 executes systemd when a byte arrives.
	releaseFD = 3
	// notifySocket is where systemd reports that it has started its units.
	notifySocket = boot.RunDir + "/notify"
	pidFile      = boot.RunDir + "/pid"
)

func findProgram() (string, error) {
	const usual = "/usr/lib/systemd/systemd"
	for _, path := range []string{usual, "/lib/systemd/systemd"} {
		if unix.Access(path, unix.X_OK) == nil {
			return path, nil
		}
	}
	return "", errors.New("the image has no " + usual + "; install the package systemd")
}

// Obstacle says why the guest cannot run systemd, or returns nil.
func Obstacle() error {
	if _, err := findProgram(); err != nil {
		return err
	}
	// systemd would mount a file system over /run, and hide the agent's files.
	var run unix.Statfs_t
	if err := unix.Statfs("/run", &run); err != nil || run.Type != unix.TMPFS_MAGIC {
		return errors.New("the image's /run holds more than 8 MiB, which is too much to keep in memory")
	}
	return nil
}

// Become starts the successor, and executes systemd when that asks for it. The caller must be PID 1, with no server and no
// children. It returns only an error.
func Become() error {
	program, err := findProgram()
	if err != nil {
		return err
	}
	released, release, err := os.Pipe()
	if err != nil {
		return err
	}
	pid, err := syscall.ForkExec(boot.AgentProgram, []string{successorName}, &syscall.ProcAttr{
		Dir: "/", Files: []uintptr{0, 1, 2, releaseFD: release.Fd()}, Sys: &syscall.SysProcAttr{Setsid: true},
	})
	if err := errors.Join(err, release.Close()); err != nil {
		return fmt.Errorf("start the agent again: %w", err)
	}
	if err := errors.Join(os.WriteFile(pidFile, fmt.Appendln(nil, pid), 0o644), configure()); err != nil {
		return fmt.Errorf("configure systemd: %w", err)
	}
	if _, err := released.Read(make([]byte, 1)); err != nil {
		return errors.New("the agent ended before systemd began")
	}
	return fmt.Errorf("run %s: %w", program, syscall.Exec(program, []string{program}, []string{"NOTIFY_SOCKET=" + notifySocket, "TERM=dumb"}))
}

// IsSuccessor reports whether Become started this process.
func IsSuccessor() bool { return os.Args[0] == successorName && os.Getppid() == 1 }

// Starter returns the successor's way to run systemd, which can be called once. That reports whether systemd has started
// its units within the wait.
func Starter() func(wait time.Duration) (finished bool, _ error) {
	syscall.CloseOnExec(releaseFD)
	release := os.NewFile(releaseFD, "the pipe to PID 1")
	return func(wait time.Duration) (bool, error) {
		defer release.Close()
		socket, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Net: "unixgram", Name: notifySocket})
		if err != nil {
			return false, err
		}
		defer os.Remove(notifySocket)
		defer socket.Close()
		_, err = release.Write([]byte{1})
		if err := errors.Join(err, socket.SetReadDeadline(time.Now().Add(wait))); err != nil {
			return false, err
		}
		for message := make([]byte, 4096); ; {
			n, err := socket.Read(message)
			if errors.Is(err, os.ErrDeadlineExceeded) {
				return false, nil
			} else if err != nil || slices.Contains(strings.Split(string(message[:n]), "\n"), "READY=1") {
				return err == nil, err
			}
		}
	}
}

// RunIfHook does the work of a command of the agent's unit and exits, if this process was started as one. A sandbox is of
// no use without its agent, so it ends when that does.
func RunIfHook() {
	if len(os.Args) != 2 || os.Args[0] != hookName {
		return
	}
	if os.Args[1] == "ended" {
		if console, err := unix.Open("/dev/console", unix.O_WRONLY|unix.O_NOCTTY, 0); err == nil {
			_ = unix.Dup3(console, unix.Stdout, 0) // the VM ends even if it cannot say why
		}
		fmt.Println(agentapi.FatalPrefix + "it was killed from inside the guest, or crashed")
		boot.Shutdown()
	}
	os.Exit(0)
}
