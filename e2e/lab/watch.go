//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"time"
)

// watcher is the host's end of a run.
type watcher struct {
	output io.Writer
	// console, if set, gets the console as it is written.
	console io.Writer
	// silence is how long the runner may send nothing before the lab counts as hung.
	silence time.Duration
}

// watch runs cmd, whose standard output is the runner's events and whose standard error is the
// console, and returns the runner's status. Any other end is an error with the console's last lines.
func (w watcher) watch(ctx context.Context, cmd *exec.Cmd) (int, error) {
	var console tail
	if cmd.Stderr = &console; w.console != nil {
		cmd.Stderr = io.MultiWriter(&console, w.console)
	}
	events, err := cmd.StdoutPipe()
	if err != nil {
		return 0, err
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	runtime.LockOSThread() // Pdeathsig follows the thread
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })
	hang := time.AfterFunc(w.silence, func() { cancel(fmt.Errorf("it hung: no sign of life for %s", w.silence)) })
	defer hang.Stop()

	status, err := w.relay(events, hang)
	cancel(err)
	_ = cmd.Wait() // killed, unless it had already failed
	if err != nil {
		return 0, fmt.Errorf("%w; the console's last lines:\n%s", context.Cause(ctx), console.lastLines(60))
	}
	return status, nil
}

func (w watcher) relay(events io.Reader, hang *time.Timer) (int, error) {
	decoder := json.NewDecoder(events)
	for {
		var e event
		if err := decoder.Decode(&e); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return 0, errors.New("it stopped before the tests ended")
		} else if err != nil {
			return 0, fmt.Errorf("read its output: %w", err)
		}
		if e.Status != nil {
			return *e.Status, nil
		}
		hang.Stop() // a slow reader of our output is no hang
		if _, err := w.output.Write(e.Output); err != nil {
			return 0, err
		}
		hang.Reset(w.silence)
	}
}

// tail keeps the end of what is written to it.
type tail struct{ data []byte }

func (t *tail) Write(p []byte) (int, error) {
	const keep = 32 << 10
	t.data = append(t.data, p...)
	t.data = t.data[max(0, len(t.data)-keep):]
	return len(p), nil
}

func (t *tail) lastLines(n int) string {
	lines := strings.Split(strings.TrimSpace(strings.ReplaceAll(string(t.data), "\r", "")), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}
