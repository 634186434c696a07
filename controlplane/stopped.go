package controlplane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/gateway"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// stoppedWait bounds the search for why a stream broke. It is longer than a restart of hostd may take.
const stoppedWait = 20 * time.Second

// WhyStopped asks the leader unless the replica shows an end. The leader waits out a pause or a
// rollback that is under way, and asks the host what became of the VM.
func (d directory) WhyStopped(ctx context.Context, id string, route gateway.Route) string {
	sb, _ := d.store.View().SandboxByID(id)
	var err error
	if sb.Phase != state.Ended {
		if err = d.settle(ctx, id, route.Epoch); ctx.Err() != nil {
			return ""
		}
		sb, _ = d.store.View().SandboxByID(id)
	}
	switch moved := sb.Epoch != route.Epoch; {
	case sb.Phase == state.Ended:
		return fmt.Sprintf("it has ended (%s): %s", sb.End.Cause, sb.End.Reason)
	case moved && sb.Restored.At.After(route.Since):
		return "it was set back to an earlier state: " + sb.Restored.Reason
	case sb.Phase == state.Paused && !sb.Dozing:
		return "it was paused"
	case moved && sb.CheckpointedAt.Equal(sb.RunningSince): // of the later runs, only a rollback starts that time anew
		return "it was rolled back to snapshot " + sb.Snapshot
	case err != nil && !moved && sb.Phase == state.Running && !errors.Is(err, rpc.Busy):
		return fmt.Sprintf("it cannot be reached on its host %s: %v", sb.Host, err)
	}
	return ""
}

// settle returns once the replica shows what became of a run.
func (d directory) settle(ctx context.Context, id string, epoch uint64) error {
	ctx, cancel := context.WithTimeout(ctx, stoppedWait)
	defer cancel()
	// The leader's call to a silent host outlasts ctx, and on the leader itself nothing else would end the wait.
	settled := make(chan error, 1)
	go func() {
		_, _, err := d.locate(ctx, findRequest{ID: id, Route: true, Refused: epoch}, false)
		settled <- cmp.Or(err, d.catchUp(ctx))
	}()
	select {
	case err := <-settled:
		return err
	case <-ctx.Done():
		return fmt.Errorf("there was no answer within %v", stoppedWait)
	}
}
