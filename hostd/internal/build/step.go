package build

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/microvm"
	"github.com/warren-vm/warren/internal/envd"
	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
)

const (
	stepTimeout     = time.Hour
	optionalTimeout = 10 * time.Minute
	endTimeout      = 2 * time.Minute
)

// runStep runs a step and captures the disk. The step's own failure is a *stepError.
func (b *Builder) runStep(ctx context.Context, r runner, step hostrpc.Step) error {
	// The variables stay out of the capture, since a build's arguments can be secrets.
	r.vm.Meta.Defaults = agentapi.Defaults{User: step.Defaults.User, Workdir: step.Defaults.Workdir}
	if err := r.vm.Configure(ctx, step.Defaults.Env); err != nil {
		return err
	}
	if err := b.act(ctx, r, step); err != nil {
		return blame(ctx, r.vm, step, err)
	}
	ending, cancel := context.WithTimeout(ctx, endTimeout)
	defer cancel()
	if err := ask(ending, r.vm, agentapi.EndStep, rpc.Empty{}); err != nil {
		return blame(ctx, r.vm, step, err)
	}
	return r.vm.Capture(ctx, step.Capture, microvm.CaptureOptions{DiskOnly: true, Shared: true})
}

// hostError is an error during a step that is not the step's fault.
type hostError struct{ error }

func (e hostError) Unwrap() error { return e.error }

func blame(ctx context.Context, vm *microvm.VM, step hostrpc.Step, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if errors.As(err, new(*stepError)) || errors.As(err, new(hostError)) {
		return err
	}
	return &stepError{title: step.Title, outcome: "failed: " + vm.Explain(err).Error()}
}

// ask calls the agent for as long as the VM lives.
func ask[Req any](ctx context.Context, vm *microvm.VM, m rpc.Method[Req, rpc.Empty], req Req) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(vm.Life(), cancel)()
	_, err := m.Call(ctx, microvm.Control(vm.Transport()), req)
	return err
}

func (b *Builder) act(ctx context.Context, r runner, step hostrpc.Step) error {
	if step.Run != nil {
		return b.run(ctx, r, step.Title, *step.Run)
	}
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	switch {
	case step.Copy != nil:
		return b.copy(ctx, r.vm, *step.Copy)
	case step.AddUser != nil:
		return ask(ctx, r.vm, agentapi.AddUser, agentapi.NewUser(*step.AddUser))
	case step.MakeWorkdir:
		return ask(ctx, r.vm, agentapi.MakeWorkdir, rpc.Empty{})
	}
	return errors.New("this host does not know the step; upgrade it")
}

func (b *Builder) run(ctx context.Context, r runner, title string, run hostrpc.Run) error {
	argv := run.Argv
	if run.Script != "" {
		const name = "script"
		mode := uint32(0o755)
		script := hostrpc.Copy{Text: &run.Script, Selection: hostrpc.Selection{Sources: []string{name}}, Dest: agentapi.ScriptDir + "/", Mode: &mode}
		if err := b.copy(ctx, r.vm, script); err != nil {
			return err
		}
		argv = append(argv, agentapi.ScriptDir+"/"+name)
	}
	if len(argv) == 0 {
		return errors.New("the command is empty")
	}
	cmd := envd.Command{Cmd: argv[0], Args: argv[1:], Tag: agentapi.StepTag, Timeout: stepTimeout}
	if run.Optional {
		cmd.Timeout = optionalTimeout
	}
	err := r.execute(ctx, title, cmd, nil)
	if failed, ok := errors.AsType[*stepError](err); ok && run.Optional && r.vm.Life().Err() == nil {
		r.emit(hostrpc.BuildOutput{Step: r.step, Lines: []string{fmt.Sprintf("This step is optional, and was skipped. It %s", failed.outcome)}})
		return nil
	}
	return err
}
