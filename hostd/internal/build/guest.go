package build

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/microvm"
	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
)

// guest is the VM of a build. The cache keeps only disks, so what follows a step has to find the guest as
// a boot from that step's disk would leave it. Most steps leave it so. After the others it is replaced.
type guest struct {
	*microvm.VM
	// booted is the guest's state before its first step.
	booted map[string]string
	// bootFrom is the capture of a step that changed that state, until the guest has been replaced.
	bootFrom string
}

func (g *guest) readState(ctx context.Context) (map[string]string, error) {
	ctx, cancel := context.WithTimeout(ctx, endTimeout)
	defer cancel()
	return ask(ctx, g.VM, agentapi.ReadState, rpc.Empty{})
}

// noteBootState reads the state that steps are compared with, unless that is known.
func (g *guest) noteBootState(ctx context.Context) (err error) {
	if g.booted == nil {
		g.booted, err = g.readState(ctx)
	}
	return err
}

// checkState follows a step, and has the guest replaced if the step changed its state.
func (g *guest) checkState(ctx context.Context, r runner, capture string) error {
	now, err := g.readState(ctx)
	if err != nil {
		return err
	}
	changed := slices.DeleteFunc(slices.Sorted(maps.Keys(now)), func(part string) bool { return now[part] == g.booted[part] })
	if len(changed) > 0 {
		g.bootFrom = capture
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
