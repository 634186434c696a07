// Package build makes a template's capture: it starts a guest, runs the template's commands in it
// and captures the result.
package build

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/microvm"
	"github.com/warren-vm/warren/hostd/internal/volumeapi"
	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
)

// baseUser is the base image's default account.
const baseUser = "user"

// importSuffix ends the ID of the capture that holds the base image until a build has attached it.
const importSuffix = "importedbase"

// Private reports whether a capture is the builder's own, which the control plane must not hear of.
func Private(capture string) bool {
	return strings.HasSuffix(capture, importSuffix) || volumeapi.IsScratch(capture)
}

// Builder implements hostrpc.Build.
type Builder struct {
	host      *microvm.Host
	baseImage string
	turns     chan struct{}
}

// New returns a builder that runs up to parallel builds at once. The others wait.
func New(host *microvm.Host, baseImage string, parallel int) *Builder {
	return &Builder{host: host, baseImage: baseImage, turns: make(chan struct{}, parallel)}
}

// Build implements hostrpc.Build.
func (b *Builder) Build(ctx context.Context, req hostrpc.BuildRequest) (hostrpc.BuildResult, error) {
	select {
	case b.turns <- struct{}{}:
		defer func() { <-b.turns }()
	case <-ctx.Done():
		return hostrpc.BuildResult{}, context.Cause(ctx)
	}
	log := newTail(maxLogBytes)
	err := b.build(ctx, req, log)
	result := hostrpc.BuildResult{Log: log.String()}
	if failed, ok := errors.AsType[*stepError](err); ok {
		result.Failure = failed.Error()
		return result, nil
	}
	if err != nil {
		return result, err
	}
	_, err = hostrpc.WaitDurable.Call(ctx, b.host.Volumes, hostrpc.CaptureRef{Capture: req.Capture})
	return result, err
}

func (b *Builder) build(ctx context.Context, req hostrpc.BuildRequest, log *tail) error {
	vm, err := b.start(ctx, req)
	if err != nil {
		return err
	}
	defer vm.Destroy()
	vm.Meta.FreshFrom = ""
	if len(req.Run) == 0 && req.StartCommand == "" && req.ReadyCommand == "" {
		vm.Meta.FreshFrom = b.host.Kernel.ID
	}

	steps := runner{vm: vm, log: log}
	for i, script := range req.Run {
		if err := steps.run(ctx, fmt.Sprintf("run step %d", i+1), script); err != nil {
			return err
		}
	}
	if err := steps.startAndWait(ctx, req.StartCommand, req.ReadyCommand); err != nil {
		return err
	}
	// Every sandbox then finds what its first command needs already in memory.
	if err := steps.warmUp(ctx); err != nil {
		return err
	}
	// Templates built on this one, and hosts of other classes, start from its disk alone.
	if err := vm.Sync(ctx); err != nil {
		return err
	}
	return vm.Capture(ctx, req.Capture, microvm.CaptureOptions{Shared: true, Final: func() error { return nil }})
}

func (b *Builder) start(ctx context.Context, req hostrpc.BuildRequest) (*microvm.VM, error) {
	from := req.From
	if from == "" {
		from = req.Capture + importSuffix
		defer b.forget(ctx, from)
		meta := microvm.Meta{Machine: hostrpc.Machine{DiskMiB: hostrpc.BaseDiskMiB}, Defaults: agentapi.Defaults{User: baseUser}}
		_, err := volumeapi.Import.Call(ctx, b.host.Volumes, volumeapi.ImportRequest{Capture: from, Path: b.baseImage, Meta: meta.Encode()})
		if err != nil {
			return nil, fmt.Errorf("import the base image: %w", err)
		}
	}
	source, err := microvm.Describe(ctx, b.host.Volumes, from)
	if err != nil {
		return nil, err
	}
	parent := source.Meta
	if req.Machine.DiskMiB < parent.Machine.DiskMiB {
		return nil, rpc.Errorf(rpc.Invalid, "a disk of %d MiB is smaller than the %d MiB that the template starts from",
			req.Machine.DiskMiB, parent.Machine.DiskMiB)
	}
	source.Meta.Machine = req.Machine
	source.Meta.Defaults.Env = map[string]string{}
	maps.Copy(source.Meta.Defaults.Env, parent.Defaults.Env)
	maps.Copy(source.Meta.Defaults.Env, req.Env)

	restore := parent.FreshFrom == b.host.Kernel.ID && parent.Machine == req.Machine && parent.Class == b.host.Class
	return b.host.Start(ctx, microvm.Spec{Source: source, Boot: !restore, Guest: microvm.Guest{VM: hostrpc.VM{Sandbox: "build"}}})
}

func (b *Builder) forget(ctx context.Context, captures ...string) {
	_, err := hostrpc.Forget.Call(context.WithoutCancel(ctx), b.host.Volumes, hostrpc.CaptureList{Captures: captures})
	if err != nil {
		b.host.Logger.Warn("cannot discard an imported image", "error", err)
	}
}

// Tidy discards what builds left when an earlier hostd died. Call it before any Build.
func (b *Builder) Tidy(ctx context.Context, held []hostrpc.CaptureStatus) {
	for _, c := range held {
		if Private(c.ID) {
			b.forget(ctx, c.ID)
		}
	}
}
