package microvm

import (
	"context"
	"fmt"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// bootUnitsWait is how long a sandbox that boots from its disk waits for systemd's units.
const bootUnitsWait = 2 * time.Minute

// HandOver frees PID 1 for StartSystemd, in a guest that runs no command and has no volume. If the guest cannot run
// systemd, it changes nothing and returns the obstacle.
func (v *VM) HandOver(ctx context.Context, g Guest) (obstacle string, _ error) {
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	err := v.during(ctx, func(ctx context.Context) error {
		reply, err := callAgent(ctx, v, agentapi.HandOver, rpc.Empty{})
		if obstacle = reply.Obstacle; err != nil || obstacle != "" {
			return err
		}
		v.transport.CloseIdleConnections()
		if err := v.process.Console.WaitFor(ctx, agentapi.HandedOverLine); err != nil {
			return fmt.Errorf("wait for the guest's agent to make way for systemd: %w", err)
		}
		return v.identify(ctx, g)
	})
	return fmt.Sprintf("%.300s", obstacle), err
}

// StartSystemd follows HandOver. It reports whether systemd has started its units within the wait.
func (v *VM) StartSystemd(ctx context.Context, wait time.Duration) (finished bool, _ error) {
	ctx, cancel := context.WithTimeout(ctx, wait+agentTimeout)
	defer cancel()
	err := v.during(ctx, func(ctx context.Context) error {
		reply, err := callAgent(ctx, v, agentapi.StartSystemd, agentapi.SystemdRequest{Wait: wait})
		finished = reply.Finished
		return err
	})
	return finished, err
}

// mountAndInit mounts the guest's volumes, and then runs its init if it has just booted and has one. A sandbox whose owner
// has broken or removed systemd still starts, so that its files can be reached.
func (v *VM) mountAndInit(ctx context.Context, spec Spec, booted bool) error {
	if !booted || !spec.RunInit || v.Meta.Init != hostrpc.InitSystemd {
		return v.mountVolumes(ctx, spec.Guest)
	}
	obstacle, err := v.HandOver(ctx, spec.Guest)
	if err != nil {
		return err
	}
	if err := v.mountVolumes(ctx, spec.Guest); err != nil {
		return err
	}
	if obstacle != "" {
		v.host.Logger.Warn("a sandbox boots without its systemd", "sandbox", spec.Guest.Sandbox, "cause", obstacle)
		return nil
	}
	finished, err := v.StartSystemd(ctx, bootUnitsWait)
	if err == nil && !finished {
		v.host.Logger.Warn("a sandbox's systemd is still starting units", "sandbox", spec.Guest.Sandbox, "after", bootUnitsWait)
	}
	return err
}
