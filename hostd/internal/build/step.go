package build

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	stepTimeout     = time.Hour
	optionalTimeout = 10 * time.Minute
	endTimeout      = 2 * time.Minute
)

// errIncomplete says that an optional step has failed.
var errIncomplete = errors.New("an optional step failed")

// runStep runs a step and captures the disk. The step's own failure is a *stepError, unless the step is optional.
func (b *Builder) runStep(ctx context.Context, g *guest, r runner, step hostrpc.Step) (incomplete bool, _ error) {
	if step.Fetch != nil {
		if err := b.fetch(ctx, r, step); err != nil {
			return false, blame(ctx, r.vm, step, err)
		}
		return false, nil
	}
	if err := g.noteBootState(ctx, step); err != nil {
		return false, r.vm.Explain(err)
	}
	// The variables stay out of the capture, since a build's arguments can be secrets.
	r.vm.Meta.Defaults = agentapi.Defaults{User: step.Defaults.User, Workdir: step.Defaults.Workdir}
	if err := r.vm.Configure(ctx, step.Defaults.Env); err != nil {
		return false, err
	}
	err := b.act(ctx, r, step)
	if incomplete = errors.Is(err, errIncomplete); err != nil && !incomplete {
		return false, blame(ctx, r.vm, step, err)
	}
	ending, cancel := context.WithTimeout(ctx, endTimeout)
	defer cancel()
	if _, err = ask(ending, r.vm, agentapi.EndStep, rpc.Empty{}); err == nil {
		err = g.checkState(ctx, r, step)
	}
	if err != nil {
		return false, blame(ctx, r.vm, step, err)
	}
	// A new guest has nothing of a secret in the memory that is captured, and has its network again.
	if step.Run != nil && (step.Run.NoNetwork || slices.ContainsFunc(step.Run.Mounts, func(m hostrpc.StepMount) bool { return len(m.Secret) > 0 })) {
		g.bootFrom = step.Capture
	}
	return incomplete, r.vm.Capture(ctx, step.Capture, microvm.CaptureOptions{DiskOnly: true, Shared: true})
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
func ask[Req, Reply any](ctx context.Context, vm *microvm.VM, m rpc.Method[Req, Reply], req Req) (Reply, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(vm.Life(), cancel)()
	return m.Call(ctx, microvm.Control(vm.Transport()), req)
}

func (b *Builder) act(ctx context.Context, r runner, step hostrpc.Step) error {
	if step.Run != nil {
		return b.run(ctx, r, step.Title, *step.Run)
	}
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	switch {
	case step.Copy != nil:
		return b.copy(ctx, r, *step.Copy)
	case step.AddUser != nil:
		_, err := ask(ctx, r.vm, agentapi.AddUser, agentapi.NewUser(*step.AddUser))
		return err
	case step.MakeWorkdir:
		_, err := ask(ctx, r.vm, agentapi.MakeWorkdir, rpc.Empty{})
		return err
	case step.DropCaches:
		_, err := ask(ctx, r.vm, agentapi.DropCaches, rpc.Empty{})
		return err
	}
	return errors.New("this host does not know the step; upgrade it")
}

func (b *Builder) run(ctx context.Context, r runner, title string, run hostrpc.Run) error {
	argv := run.Argv
	if run.Script != "" {
		const name = "script"
		mode := uint32(0o755)
		script := hostrpc.Copy{Text: &run.Script, Selection: hostrpc.Selection{Sources: []string{name}}, Dest: agentapi.ScriptDir + "/", Mode: &mode}
		if err := b.copy(ctx, r, script); err != nil {
			return err
		}
		argv = append(argv, agentapi.ScriptDir+"/"+name)
	}
	if len(argv) == 0 {
		return errors.New("the command is empty")
	}
	if err := b.mount(ctx, r, run.Mounts); err != nil {
		return err
	}
	if run.NoNetwork {
		if err := r.vm.SetEgress(hostrpc.Egress{Deny: []string{"0.0.0.0/0"}}); err != nil {
			return hostError{err}
		}
	}
	r.hidden = secretLines(run.Mounts)
	cmd := envd.Command{Cmd: argv[0], Args: argv[1:], Env: secretVariables(run.Mounts), Exact: run.Exact, Tag: agentapi.StepTag, Timeout: stepTimeout}
	if run.Optional {
		cmd.Timeout = optionalTimeout
	}
	err := r.execute(ctx, title, cmd, nil)
	if failed, ok := errors.AsType[*stepError](err); ok && run.Optional && r.vm.Life().Err() == nil {
		r.log("This step " + failed.outcome + ". It is optional, so the build goes on, and the next one runs again from here.")
		return errIncomplete
	}
	return err
}
