package cli

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/cli/docker"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/version"
)

const (
	// maxSocketPath is the longest path of a Unix socket that both Linux and macOS take.
	maxSocketPath = 103
	// removeTimeout bounds the clean-up after `warren docker run`.
	removeTimeout = 5 * time.Minute
)

// otherDaemonVariables would send a client to another Docker daemon, or make it expect TLS.
var otherDaemonVariables = []string{"DOCKER_CONTEXT", "DOCKER_TLS", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH"}

func dockerCommand(a *app) *cobra.Command {
	var socket string
	serve := a.remote("serve", "Serve the Docker Engine API on a Unix socket, until interrupted", func(ctx context.Context, _ []string) error {
		return a.serveDocker(ctx, socket)
	})
	serve.Long = serve.Short + `.

Each container is a sandbox, and lives until it is removed. A later endpoint on the same socket
publishes its ports again.`
	serve.Example = "  warren docker serve --socket ~/warren.sock &\n  export DOCKER_HOST=unix://$HOME/warren.sock DOCKER_BUILDKIT=0\n  docker run --rm python:3.12 python -V"
	serve.Flags().StringVar(&socket, "socket", "", "the socket's `path`")

	run := a.remote("run COMMAND [ARGUMENT...]", "Run a command whose Docker containers are sandboxes, and then remove those", a.runWithDocker)
	run.Long = run.Short + `.

The command gets DOCKER_HOST, and its exit code is passed on. Only the containers that it created are
removed. The images that it pulled, built or committed stay.`
	run.Example = "  warren docker run -- docker run python:3.12 python -V\n  warren docker run -- python -m swebench.harness.run_evaluation ..."
	run.Flags().SetInterspersed(false)
	return group("docker", "Let Docker's clients use the cluster", serve, run)
}

// startDocker serves an endpoint until stop, which removes the socket. It checks the key first.
func (a *app) startDocker(ctx context.Context, socket, owner string) (_ *docker.Server, stop func() error, _ error) {
	if _, err := a.api.WhoAmI(ctx); err != nil {
		return nil, nil, err
	}
	login, err := a.chooseLogin()
	if err != nil {
		return nil, nil, err
	}
	server, err := docker.New(docker.Config{
		Cluster: client.Config{Endpoint: login.Endpoint, APIKey: login.APIKey, UserAgent: "warren-docker/" + version.String()},
		Owner:   owner, Logger: slog.New(slog.NewTextHandler(a.stderr, nil)),
	})
	if err != nil {
		return nil, nil, err
	}
	l, err := listenPrivately(socket)
	if err != nil {
		server.Close()
		return nil, nil, err
	}
	serving, cancel := context.WithCancel(context.WithoutCancel(ctx))
	served := make(chan error, 1)
	go func() { served <- server.Serve(serving, l) }()
	return server, func() error { cancel(); return <-served }, nil
}

// listenPrivately binds a socket that only this user can use. It takes the place of one that a killed endpoint left.
func listenPrivately(path string) (net.Listener, error) {
	if len(path) > maxSocketPath {
		return nil, fmt.Errorf("the socket's path %s is longer than %d bytes", path, maxSocketPath)
	}
	if info, err := os.Lstat(path); err == nil {
		if info.Mode().Type() != os.ModeSocket {
			return nil, fmt.Errorf("%s exists, and is not a socket", path)
		}
		conn, err := net.Dial("unix", path)
		if err == nil {
			_ = conn.Close()
			return nil, fmt.Errorf("another program serves %s", path)
		}
		if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(path) // if this fails, so does Listen
		}
	}
	// With a chmod after the bind, another user could connect in between.
	defer unix.Umask(unix.Umask(0o177))
	l, err := net.Listen("unix", path)
	if err != nil {
		return nil, fmt.Errorf("make the socket: %w", err)
	}
	return l, nil
}

func (a *app) serveDocker(ctx context.Context, socket string) error {
	if socket == "" {
		return errors.New("--socket is missing")
	}
	socket, err := filepath.Abs(socket)
	if err != nil {
		return err
	}
	machine, err := os.Hostname()
	if err != nil {
		return err
	}
	ctx, release := interruptible(ctx)
	defer release()
	server, stop, err := a.startDocker(ctx, socket, machine+":"+socket)
	if err != nil {
		return err
	}
	defer server.Close()
	host := "unix://" + socket
	if err = a.result(map[string]string{"DOCKER_HOST": host, "DOCKER_BUILDKIT": "0"}, "export DOCKER_HOST="+shellQuote(host)+" DOCKER_BUILDKIT=0"); err == nil {
		<-ctx.Done()
	}
	return errors.Join(err, stop())
}

func (a *app) runWithDocker(ctx context.Context, args []string) error {
	// Signals are caught from before the start until after the clean-up.
	signals := make(chan os.Signal, 8)
	for _, sig := range []os.Signal{syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGHUP} {
		if !signal.Ignored(sig) { // as SIGHUP is under nohup
			signal.Notify(signals, sig)
		}
	}
	defer signal.Stop(signals)

	dir, err := os.MkdirTemp("", "warren-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	socket := filepath.Join(dir, "docker.sock")
	server, stop, err := a.startDocker(ctx, socket, "run:"+rand.Text())
	if err != nil {
		return err
	}
	defer server.Close()

	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = a.stdin, a.stdout, a.stderr
	cmd.Env = append(slices.DeleteFunc(os.Environ(), func(pair string) bool {
		name, _, _ := strings.Cut(pair, "=")
		return slices.Contains(otherDaemonVariables, name)
	}), "DOCKER_HOST=unix://"+socket, "DOCKER_BUILDKIT=0")
	outcome := runRelaying(cmd, signals)

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), removeTimeout)
	defer cancel()
	if err := errors.Join(stop(), server.RemoveOwned(ctx)); err != nil {
		return fmt.Errorf("some of the command's containers may be left (`warren ls` shows them): %w", err)
	}
	return outcome
}

// runRelaying runs a program and passes signals on to it. It returns an exitCode if that does not succeed.
func runRelaying(cmd *exec.Cmd, signals <-chan os.Signal) error {
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan error, 1)
	go func() { exited <- cmd.Wait() }()
	for {
		select {
		case sig := <-signals:
			// A terminal sends these two to the program as well, and a second one often means "do not tidy up".
			if sig != syscall.SIGINT && sig != syscall.SIGQUIT || !inForeground() {
				_ = cmd.Process.Signal(sig) // it may have just ended
			}
		case err := <-exited:
			if _, failed := errors.AsType[*exec.ExitError](err); !failed {
				return err
			}
			if status, ok := cmd.ProcessState.Sys().(syscall.WaitStatus); ok && status.Signaled() {
				return exitCode(128 + status.Signal())
			}
			return exitCode(cmd.ProcessState.ExitCode())
		}
	}
}

// inForeground reports whether this process gets the signals of a terminal's keys.
func inForeground() bool {
	tty, err := os.Open("/dev/tty")
	if err != nil {
		return false
	}
	defer tty.Close()
	group, err := unix.IoctlGetInt(int(tty.Fd()), unix.TIOCGPGRP)
	return err == nil && group == syscall.Getpgrp()
}
