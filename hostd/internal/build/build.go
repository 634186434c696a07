// Package build makes a template's capture: it starts a guest, runs the template's steps in it,
// keeps the disk after each, and captures the result. It never mounts what a guest has written.
package build

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// baseUser is the base image's default account.
const baseUser = "user"

// importSuffix ends the ID of the capture that holds the base image until a build has attached it.
const importSuffix = "importedbase"

// Private reports whether a capture is the builder's own, which the control plane must not hear of.
func Private(capture string) bool {
	return strings.HasSuffix(capture, importSuffix) || storageapi.IsScratch(capture)
}

// Builder implements hostrpc's methods for builds.
type Builder struct {
	host      *microvm.Host
	baseImage string
	dataDir   string
	turns     chan struct{}
	// receiving and digesting bound the work on uploads. They are separate so that slow senders hold up no build.
	receiving, digesting chan struct{}
}

// New returns a builder that runs up to parallel builds at once. The others wait.
func New(host *microvm.Host, baseImage, dataDir string, parallel int) *Builder {
	return &Builder{
		host: host, baseImage: baseImage, dataDir: dataDir,
		turns: make(chan struct{}, parallel), receiving: make(chan struct{}, maxUploads), digesting: make(chan struct{}, parallel),
	}
}

// Register serves the methods on mux.
func (b *Builder) Register(mux *http.ServeMux) {
	hostrpc.Build.Handle(mux, b.Build)
	hostrpc.DigestFiles.Handle(mux, b.digestFiles)
	hostrpc.ReadDefaults.Handle(mux, func(ctx context.Context, ref hostrpc.CaptureRef) (hostrpc.Defaults, error) {
		source, err := microvm.Describe(ctx, b.host.Storage, ref.Capture)
		return hostrpc.Defaults(source.Meta.Defaults), err
	})
	mux.HandleFunc("POST "+hostrpc.UploadPath+"{capture}", func(w http.ResponseWriter, r *http.Request) {
		// A sender that stalls must not keep hostd from stopping.
		defer context.AfterFunc(r.Context(), func() { _ = http.NewResponseController(w).SetReadDeadline(time.Now()) })()
		if err := b.receive(r.Context(), r.PathValue("capture"), r.Body); err != nil {
			rpc.WriteError(w, err)
		}
	})
}

func take(ctx context.Context, turns chan struct{}) (release func(), err error) {
	select {
	case turns <- struct{}{}:
		return func() { <-turns }, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// Build implements hostrpc.Build.
func (b *Builder) Build(ctx context.Context, req hostrpc.BuildRequest, emit func(hostrpc.BuildOutput)) (result hostrpc.BuildResult, err error) {
	release, err := take(ctx, b.turns)
	if err != nil {
		return result, err
	}
	defer release()
	result.StepVersion = hostrpc.StepVersion
	err = b.build(ctx, req, emit, &result)
	var made []string
	for _, step := range req.Steps[:result.Done] {
		made = append(made, step.Capture)
	}
	if failed, ok := errors.AsType[*stepError](err); ok {
		result.Failure = failed.Error()
	} else if err != nil {
		return result, err
	} else {
		made = append(made, req.Capture)
	}
	for _, id := range slices.DeleteFunc(made, func(id string) bool { return id == "" }) {
		if _, err := hostrpc.WaitDurable.Call(ctx, b.host.Storage, hostrpc.CaptureRef{Capture: id}); err != nil {
			return result, err
		}
	}
	return result, nil
}

// build runs the steps, and records in result how far they got, also after an error.
func (b *Builder) build(ctx context.Context, req hostrpc.BuildRequest, emit func(hostrpc.BuildOutput), result *hostrpc.BuildResult) error {
	vm, err := b.start(ctx, req)
	if err != nil {
		return err
	}
	g := &guest{VM: vm}
	defer g.close()
	defaults, fresh := g.Meta.Defaults, req.StartCommand == "" && req.ReadyCommand == ""
	g.Meta.FreshFrom = ""
	for i, step := range req.Steps {
		r := runner{step: i, emit: emit}
		if r.announce(step.Title); step.Capture != "" {
			if err := b.refresh(ctx, g, req); err != nil {
				return err
			}
			fresh, r.vm = false, g.VM
			if incomplete, err := b.runStep(ctx, g, r, step); err != nil {
				return err
			} else if incomplete {
				result.Incomplete = append(result.Incomplete, i)
			}
		}
		result.Done++
	}
	if req.Capture == "" {
		return nil
	}
	if err := b.refresh(ctx, g, req); err != nil {
		return err
	}
	if g.Meta.Defaults = defaults; fresh {
		g.Meta.FreshFrom = b.host.Kernel.ID
	}
	err = finish(ctx, runner{vm: g.VM, step: len(req.Steps), emit: emit, env: req.StartEnv}, req)
	result.Init = g.Meta.Init
	return err
}

// finish makes the template's capture.
func finish(ctx context.Context, r runner, req hostrpc.BuildRequest) error {
	if err := r.vm.Configure(ctx, nil); err != nil {
		return err
	}
	if err := r.startInit(ctx, req.Init); err != nil {
		return err
	}
	if err := r.startAndWait(ctx, req.StartCommand, req.ReadyCommand); err != nil {
		return err
	}
	// Every sandbox then finds what its first command needs already in memory.
	if err := r.warmUp(ctx); err != nil {
		return err
	}
	// Flush the disk, since templates built on this one, and hosts of other classes, start from the disk alone.
	if err := r.vm.Sync(ctx); err != nil {
		return err
	}
	return r.vm.Capture(ctx, req.Capture, microvm.CaptureOptions{Shared: true, Final: func() error { return nil }})
}

func (b *Builder) start(ctx context.Context, req hostrpc.BuildRequest) (*microvm.VM, error) {
	from := req.From
	if from == "" {
		from = req.Capture + importSuffix
		defer b.forget(ctx, from)
		meta := microvm.Meta{Machine: hostrpc.Machine{DiskMiB: hostrpc.BaseDiskMiB}, Defaults: agentapi.Defaults{User: baseUser, Command: &hostrpc.ImageCommand{}}}
		_, err := storageapi.Import.Call(ctx, b.host.Storage, storageapi.ImportRequest{Capture: from, Path: b.baseImage, Meta: meta.Encode()})
		if err != nil {
			return nil, fmt.Errorf("import the base image: %w", err)
		}
	}
	source, err := microvm.Describe(ctx, b.host.Storage, from)
	if err != nil {
		return nil, err
	}
	source, release, err := b.host.WithDrives(ctx, source, req.Drives)
	if err != nil {
		return nil, err
	}
	defer release()
	parent := source.Meta
	if req.Machine.DiskMiB < parent.Machine.DiskMiB {
		return nil, rpc.Errorf(rpc.Invalid, "a disk of %d MiB is smaller than the %d MiB that the template starts from",
			req.Machine.DiskMiB, parent.Machine.DiskMiB)
	}
	source.Meta.Machine = req.Machine
	if req.Defaults != nil {
		source.Meta.Defaults = agentapi.Defaults(*req.Defaults)
	}

	restore := parent.FreshFrom == b.host.Kernel.ID && parent.Machine == req.Machine && parent.Class == b.host.Class
	spec := microvm.Spec{Source: source, Boot: !restore, Egress: req.Egress, Guest: buildGuest}
	vm, err := b.host.Start(ctx, spec)
	if errors.Is(err, rpc.Unloadable) {
		spec.Boot = true // the restore was only a shortcut
		return b.host.Start(ctx, spec)
	}
	return vm, err
}

func (b *Builder) forget(ctx context.Context, captures ...string) {
	_, err := hostrpc.Forget.Call(context.WithoutCancel(ctx), b.host.Storage, hostrpc.CaptureList{Captures: captures})
	if err != nil {
		b.host.Logger.Warn("cannot discard an imported image", "error", err)
	}
}

// Tidy discards what builds left when an earlier hostd died. Call it before any Build.
func (b *Builder) Tidy(ctx context.Context, served storageapi.Status) {
	for _, s := range served.Slots {
		if strings.HasPrefix(s.Name, slotPrefix) {
			b.removeSlot(ctx, s.Slot)
		}
	}
	if err := os.RemoveAll(b.spoolDir()); err != nil {
		b.host.Logger.Warn("cannot discard unfinished uploads", "error", err)
	}
	for _, c := range served.Captures {
		if Private(c.ID) {
			b.forget(ctx, c.ID)
		}
	}
}
