package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/warren-vm/warren/hostd/internal/microvm"
	"github.com/warren-vm/warren/internal/envd"
)

const (
	maxLogBytes    = 64 << 10
	maxOutputBytes = 4 << 10 // of a failed step, in its error

	stepTimeout  = time.Hour
	readyTimeout = 10 * time.Minute
	readyPause   = 500 * time.Millisecond
	// settleTime is what a start command gets when no ready command says how long it needs.
	settleTime = 5 * time.Second
)

// stepError is the failure of one of the template's own commands.
type stepError struct{ step, script, outcome, output string }

func (e *stepError) Error() string {
	return strings.TrimSpace(fmt.Sprintf("%s (%.200q) %s\n%s", e.step, e.script, e.outcome, e.output))
}

type runner struct {
	vm  *microvm.VM
	log io.Writer
}

// run runs one command to its end. The command's own failure is a *stepError.
func (r runner) run(ctx context.Context, step, script string) error {
	fmt.Fprintf(r.log, "==> %s: %s\n", step, script)
	cmd := envd.Shell(script)
	cmd.Timeout = stepTimeout
	return r.execute(ctx, step, cmd, r.log, nil)
}

// execute calls started, if it is not nil, once the command runs.
func (r runner) execute(ctx context.Context, step string, cmd envd.Command, log io.Writer, started func()) error {
	output := newTail(maxOutputBytes)
	var exit envd.Exit
	stream, err := r.vm.Envd().Start(ctx, cmd)
	if err == nil {
		defer stream.Close()
		defer context.AfterFunc(r.vm.Life(), func() { stream.Close() })()
		if started != nil {
			started()
		}
		both := io.MultiWriter(output, log)
		exit, err = stream.Wait(both, both)
	}
	failed := &stepError{step: step, script: cmd.Args[len(cmd.Args)-1], output: output.String()}
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, envd.DeadlineExceeded):
		failed.outcome = fmt.Sprintf("did not finish within %s", cmd.Timeout)
	case err != nil:
		failed.outcome = "was cut short: " + r.vm.Explain(err).Error()
	case exit.Code != 0:
		failed.outcome = "failed: " + cmp.Or(exit.Error, exit.Status)
	default:
		return nil
	}
	return failed
}

// startAndWait leaves the start command running, and returns once the template is ready. The
// start command may exit, but not fail.
func (r runner) startAndWait(ctx context.Context, start, ready string) error {
	if start == "" {
		return r.waitReady(ctx, ready)
	}
	fmt.Fprintf(r.log, "==> start command: %s\n", start)
	ctx, cancel := context.WithCancelCause(ctx)
	started, finished := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(finished)
		if err := r.execute(ctx, "the start command", envd.Shell(start), r.log, func() { close(started) }); err != nil {
			cancel(err)
		}
	}()
	defer func() {
		cancel(nil) // drops the stream, not the command
		<-finished
	}()
	select {
	case <-started:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if ready == "" {
		return pause(ctx, settleTime)
	}
	return r.waitReady(ctx, ready)
}

func (r runner) waitReady(ctx context.Context, script string) error {
	if script == "" {
		return nil
	}
	fmt.Fprintf(r.log, "==> ready command: %s\n", script)
	cmd := envd.Shell(script)
	for deadline := time.Now().Add(readyTimeout); ; {
		cmd.Timeout = max(time.Until(deadline), time.Minute)
		err := r.execute(ctx, "the ready command", cmd, io.Discard, nil)
		failed, ok := errors.AsType[*stepError](err)
		if !ok || r.vm.Life().Err() != nil {
			return err
		}
		if time.Now().After(deadline) {
			failed.outcome = fmt.Sprintf("did not succeed within %s; the last try %s", readyTimeout, failed.outcome)
			return failed
		}
		if err := pause(ctx, readyPause); err != nil {
			return err
		}
	}
}

// warmUp runs a login shell. An image is free not to have a working one.
func (r runner) warmUp(ctx context.Context) error {
	cmd := envd.Shell("echo")
	cmd.Timeout = time.Minute
	_ = r.execute(ctx, "the login shell", cmd, io.Discard, nil)
	return context.Cause(ctx)
}

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
