package egress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/filelock"
	"github.com/warren-vm/warren/internal/machine/nsexec"
)

// inheritedVariables choose the roots that servers' certificates must lead to. The process gets no other variable.
var inheritedVariables = []string{"SSL_CERT_FILE", "SSL_CERT_DIR"}

// timerSlack is how late the kernel may end the process's sleeps. With the default, the Go runtime's monitor wakes every 70 µs
// during a transfer, and takes the core from it.
const timerSlack = time.Millisecond

// launch starts the process in a session of its own, and returns once it listens.
func (c *Client) launch() error {
	stderr, err := os.OpenFile(filepath.Join(c.cfg.Dir, errorFile), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer stderr.Close()
	ready, stdout, err := os.Pipe()
	if err != nil {
		return err
	}
	defer ready.Close()
	cmd := &exec.Cmd{
		Path: self, Args: []string{os.Args[0], Subcommand, c.cfg.Dir}, Dir: "/", Env: []string{},
		Stdout: stdout, Stderr: stderr, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	for _, name := range inheritedVariables {
		if value := os.Getenv(name); value != "" {
			cmd.Env = append(cmd.Env, name+"="+value)
		}
	}
	err = nsexec.Do(func() error {
		_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(timerSlack.Nanoseconds()), 0, 0, 0) // the process inherits it from this thread
		if c.cfg.Enter != nil {
			done, err := c.cfg.Enter(cmd.SysProcAttr)
			if err != nil {
				return err
			}
			defer done()
		}
		return cmd.Start()
	})
	if _ = stdout.Close(); err != nil {
		return fmt.Errorf("start the egress proxy: %w", err)
	}
	go func() { _ = cmd.Wait() }() // it may outlive hostd
	_ = ready.SetReadDeadline(time.Now().Add(callTimeout))
	if _, err = io.Copy(io.Discard, ready); err == nil {
		_, err = call(context.Background(), c, getStatus, rpc.Empty{})
	}
	if err != nil {
		_ = cmd.Process.Kill()
		return fmt.Errorf("start the egress proxy: %w: %s", err, c.lastWords())
	}
	return nil
}

// lastWords returns the beginning of what the last process wrote as it died.
func (c *Client) lastWords() string {
	text, _ := os.ReadFile(filepath.Join(c.cfg.Dir, errorFile))
	return fmt.Sprintf("%.2000s", text)
}

// end returns once no process is left.
func (c *Client) end() error {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	c.running = false
	for {
		lock, err := filelock.Exclusive(filepath.Join(c.cfg.Dir, lockFile))
		switch {
		case err == nil:
			return lock.Close()
		case errors.Is(err, fs.ErrNotExist):
			return nil
		case !errors.Is(err, filelock.ErrHeld):
			return err
		}
		_, _ = exit.Call(ctx, c.rpc, rpc.Empty{}) // it may end before it has answered
		if !await.Sleep(ctx, 10*time.Millisecond) {
			return errors.New("the egress proxy does not answer; kill the process warren-egress")
		}
	}
}
