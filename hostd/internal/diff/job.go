package diff

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	comparerMemoryMiB = 512
	// maxReplyBytes has room for the longest list as JSON, in which paths are in base 64.
	maxReplyBytes = 2*hostrpc.MaxChangePathBytes + 100*hostrpc.MaxChanges
)

var (
	errNoSuchPath = errors.New("neither drive has the path")

	noNetwork = hostrpc.Egress{Deny: []string{"0.0.0.0/0"}}
	diffGuest = microvm.Guest{VM: hostrpc.VM{Sandbox: "diff"}}
)

// job runs the guests of one diff, and owns the captures that it makes on the way.
type job struct {
	host      *microvm.Host
	sandboxes Sandboxes
	scratch   []string
}

func (j *job) newScratch() string {
	j.scratch = append(j.scratch, storageapi.NewScratchID())
	return j.scratch[len(j.scratch)-1]
}

func (j *job) forgetScratch(ctx context.Context) {
	if _, err := hostrpc.Forget.Call(context.WithoutCancel(ctx), j.host.Storage, hostrpc.CaptureList{Captures: j.scratch}); err != nil {
		j.host.Logger.Warn("cannot discard the scratch captures of a diff", "error", err)
	}
}

// flushed returns a capture whose drives have all that the capture's guest has written. The last writes can be
// only in its memory, so a copy of that guest runs for as long as it takes to flush them.
func (j *job) flushed(ctx context.Context, capture string) (microvm.Source, error) {
	source, err := microvm.Describe(ctx, j.host.Storage, capture)
	if err != nil || !source.HasMemory {
		return source, err
	}
	// A greeting would move the clock and change the identity, which the copy's programs may answer by writing
	// files. But only a greeted guest lets go of its volumes, on which the flush could wait.
	spec := microvm.Spec{Source: source, Egress: noNetwork, Guest: diffGuest, Ungreeted: len(source.Meta.Mounts) == 0}
	vm, err := j.sandboxes.StartHelper(ctx, spec)
	if err != nil {
		return source, fmt.Errorf("restore a copy of capture %s: %w", capture, err)
	}
	defer vm.Destroy()
	// A capture that was cancelled could be committed after it has been forgotten, so the guest is ended instead.
	defer context.AfterFunc(ctx, vm.Destroy)()
	source.Capture, source.HasMemory = j.newScratch(), false
	leaveStopped := func() error { return nil }
	if err := vm.Capture(context.WithoutCancel(ctx), source.Capture, microvm.CaptureOptions{DiskOnly: true, Final: leaveStopped}); err != nil {
		return source, fmt.Errorf("flush a copy of capture %s: %w", capture, err)
	}
	return source, nil
}

// compare boots a guest with both drives, whose root is that of the sandbox's template.
func (j *job) compare(ctx context.Context, drives storageapi.PairRequest, rootMiB int, path string) (none hostrpc.DiffResult, _ error) {
	source := microvm.Source{Capture: j.newScratch(), Meta: microvm.Meta{Machine: hostrpc.Machine{CPUs: 1, MemoryMiB: comparerMemoryMiB, DiskMiB: rootMiB}}}
	drives.Capture, drives.Meta = source.Capture, source.Meta.Encode()
	// The call must not be cancelled, or the server could commit the capture after it has been forgotten.
	paired, err := storageapi.Pair.Call(context.WithoutCancel(ctx), j.host.Storage, drives)
	if _, refused := errors.AsType[*rpc.Error](err); err != nil && !refused {
		return none, rpc.Errorf(rpc.Unavailable, "the storage server is down, or has not been restarted since its upgrade: %v", err)
	} else if err != nil || len(paired.MayDiffer) == 0 && path == "/" {
		return none, err
	}
	vm, err := j.sandboxes.StartHelper(ctx, microvm.Spec{Source: source, Boot: true, Egress: noNetwork, Guest: diffGuest})
	if err != nil {
		return none, fmt.Errorf("boot a guest to compare in: %w", err)
	}
	defer vm.Destroy()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(vm.Life(), cancel)()
	agent := microvm.Control(vm.Transport())
	agent.MaxReplyBytes = maxReplyBytes
	reply, err := agentapi.CompareDrives.Call(ctx, agent, agentapi.CompareRequest{Path: path, MayDiffer: paired.MayDiffer})
	switch {
	case err != nil:
		// This drops the error's code, so that a guest cannot pass its refusal off as the host's.
		return none, fmt.Errorf("%.1000s", vm.Explain(err).Error())
	case !reply.Found:
		return none, errNoSuchPath
	case slices.ContainsFunc(reply.Changes, malformed):
		return none, errors.New("the guest's agent gave a malformed list")
	}
	return reply.DiffResult, nil
}

// malformed is for the reply of a guest that has read a file system of the user's making.
func malformed(c hostrpc.FileChange) bool {
	return len(c.Path) == 0 || c.Path[0] != '/' ||
		!slices.Contains([]string{hostrpc.FileAdded, hostrpc.FileChanged, hostrpc.FileDeleted}, c.Change) ||
		!slices.Contains([]string{hostrpc.TypeFile, hostrpc.TypeDirectory, hostrpc.TypeSymlink, hostrpc.TypeOther}, c.Type)
}
