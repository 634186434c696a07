package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	readyTimeout = 10 * time.Minute
	readyPause   = 500 * time.Millisecond
	// settleTime is what a start command gets when no ready command says how long it needs.
	settleTime = 5 * time.Second
)

// stepError is the failure of one of the template's own steps or commands.
type stepError struct{ title, outcome, output string }

func (e *stepError) Error() string {
	return strings.TrimSpace(fmt.Sprintf("%s %s\n%s", e.title, e.outcome, e.output))
}

// runner runs the commands of one step.
type runner struct {
	vm   *microvm.VM
	step int
	emit func(hostrpc.BuildOutput)
	// env is added to the variables of the start and ready commands.
	env map[string]string
	// hidden holds the texts of secrets, which are kept out of the log.
	hidden [][]byte
}

func (r runner) announce(title string) {
	r.emit(hostrpc.BuildOutput{Step: r.step, Title: true, Lines: []string{title}})
}

func (r runner) log(line string) { r.emit(hostrpc.BuildOutput{Step: r.step, Lines: []string{line}}) }

// quiet returns a runner that logs nothing.
func (r runner) quiet() runner {
	r.emit = nil
	return r
}

func (r runner) shell(script string) envd.Command {
	cmd := envd.Shell(script)
	cmd.Env = r.env
	return cmd
}

// execute runs a command to its end, and calls started, if it is not nil, once the command runs. The
// command's own failure is a *stepError.
func (r runner) execute(ctx context.Context, title string, cmd envd.Command, started func()) error {
	out := &output{step: r.step, emit: r.emit}
	var exit envd.Exit
	stream, err := r.vm.Envd().Start(ctx, cmd)
	if err == nil {
		defer stream.Close()
		defer context.AfterFunc(r.vm.Life(), func() { stream.Close() })()
		if started != nil {
			started()
		}
		stdout, stderr := &censor{to: out, hidden: r.hidden}, &censor{to: out, hidden: r.hidden}
		exit, err = stream.Wait(stdout, stderr)
		_, _ = stdout.Close(), stderr.Close() // an output takes every write
	}
	failed := &stepError{title: title, output: out.finish()}
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, envd.DeadlineExceeded):
		failed.outcome = fmt.Sprintf("did not finish within %s", cmd.Timeout)
	case errors.Is(err, envd.Unauthenticated) && stream == nil && len(cmd.Args) > 0:
		// The user is unknown. E2B's clients recognise that by this exact text.
		failed.outcome = fmt.Sprintf("failed to run command '%.200s': command failed: unauthenticated: %v", cmd.Args[len(cmd.Args)-1], err)
	case err != nil && stream == nil:
		failed.outcome = "could not start: " + r.vm.Explain(err).Error()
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
	title := fmt.Sprintf("the start command (%.200q)", start)
	r.announce(title)
	ctx, cancel := context.WithCancelCause(ctx)
	started, finished := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(finished)
		if err := r.execute(ctx, title, r.shell(start), func() { close(started) }); err != nil {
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
		await.Sleep(ctx, settleTime)
		return context.Cause(ctx)
	}
	return r.waitReady(ctx, ready)
}

func (r runner) waitReady(ctx context.Context, script string) error {
	if script == "" {
		return nil
	}
	title := fmt.Sprintf("the ready command (%.200q)", script)
	r.announce(title)
	cmd := r.shell(script)
	for deadline := time.Now().Add(readyTimeout); ; {
		cmd.Timeout = max(time.Until(deadline), time.Minute)
		err := r.quiet().execute(ctx, title, cmd, nil)
		failed, ok := errors.AsType[*stepError](err)
		if !ok || r.vm.Life().Err() != nil {
			return err
		}
		if time.Now().After(deadline) {
			failed.outcome = fmt.Sprintf("did not succeed within %s; the last try %s", readyTimeout, failed.outcome)
			return failed
		}
		if !await.Sleep(ctx, readyPause) {
			return context.Cause(ctx)
		}
	}
}

// warmUp runs a login shell, so that its pages are in the capture. It is no error if the image has no working shell.
func (r runner) warmUp(ctx context.Context) error {
	cmd := envd.Shell("echo")
	cmd.Timeout = time.Minute
	_ = r.quiet().execute(ctx, "the login shell", cmd, nil)
	return context.Cause(ctx)
}
