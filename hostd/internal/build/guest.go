package build

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// guest is the VM of a build. The build cache keeps only disks, so each step must see the state that a boot from the
// previous step's disk would give. After a step that changes kernel state, the VM is therefore replaced by a fresh boot.
type guest struct {
	*microvm.VM
	// booted is the kernel state before the first step. Until whole is set, it has only the parts that file steps can
	// change.
	booted map[string]string
	whole  bool
	// bootFrom is the capture of a step that changed that state, until the guest has been replaced.
	bootFrom string
}

// readState reads the parts of the state that the step can change.
func (g *guest) readState(ctx context.Context, step hostrpc.Step) (map[string]string, error) {
	ctx, cancel := context.WithTimeout(ctx, endTimeout)
	defer cancel()
	return ask(ctx, g.VM, agentapi.ReadState, agentapi.StateScope{FilesOnly: step.Run == nil})
}

// noteBootState reads the state that steps are compared with, unless that is known.
func (g *guest) noteBootState(ctx context.Context, step hostrpc.Step) (err error) {
	if g.booted == nil || step.Run != nil && !g.whole {
		g.booted, err = g.readState(ctx, step)
		g.whole = step.Run != nil
	}
	return err
}

// checkState is called after a step. If the step changed the kernel state, it marks the guest for replacement.
func (g *guest) checkState(ctx context.Context, r runner, step hostrpc.Step) error {
	now, err := g.readState(ctx, step)
	if err != nil {
		return err
	}
	changed := slices.DeleteFunc(slices.Sorted(maps.Keys(now)), func(part string) bool { return now[part] == g.booted[part] })
	if len(changed) > 0 {
		g.bootFrom = step.Capture
		r.log("This step changed " + strings.Join(changed, ", ") + ". Only files outlast a step, so the guest boots again. Use the start command for the rest.")
	}
	return nil
}

// refresh replaces a guest whose state a step has changed.
func (b *Builder) refresh(ctx context.Context, g *guest, req hostrpc.BuildRequest) error {
	if g.bootFrom == "" {
		return nil
	}
	req.From, req.Drives = g.bootFrom, nil // the capture has the drives
	g.close()
	vm, err := b.start(ctx, req)
	g.VM = vm
	return err
}

func (g *guest) close() {
	if g.VM != nil {
		g.Destroy()
	}
	*g = guest{}
}
