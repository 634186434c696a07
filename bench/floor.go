package bench

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/warren-vm/warren/cli/dev"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// floor is the process that drives bare VMMs.
type floor struct {
	rpc    rpc.Client
	cmd    *exec.Cmd
	stop   context.CancelFunc
	stderr tail
}

// withFloor starts the floor, calls measure, and stops the floor again.
func (r *run) withFloor(ctx context.Context, measure func(context.Context, *run) error) (err error) {
	r.say("starting the floor")
	if r.floor, err = startFloor(ctx, r, filepath.Join(r.dataDir, "floor.sock")); err != nil {
		return err
	}
	err = measure(ctx, r)
	return errors.Join(err, r.floor.close())
}

func startFloor(ctx context.Context, r *run, socket string) (*floor, error) {
	hostd, err := dev.FindHostd()
	if err != nil {
		return nil, err
	}
	args := []string{"floor", "--data-dir", dev.HostDir(r.dataDir), "--capture", r.template.CaptureID, "--socket", socket}
	f := &floor{rpc: rpc.Client{Base: "http://floor", HTTP: &http.Client{Transport: unixTransport(socket)}}}
	flags := maps.Clone(r.HostFlags)
	delete(flags, "block") // its drives are plain files
	var life context.Context
	life, f.stop = context.WithCancel(ctx)
	f.cmd = childCommand(life, hostd, append(args, dev.FlagArgs(flags)...)...)
	f.cmd.Stderr, f.cmd.WaitDelay = &f.stderr, time.Minute
	stdout, err := f.cmd.StdoutPipe()
	if err == nil {
		err = f.cmd.Start()
	}
	if err != nil {
		f.stop()
		return nil, fmt.Errorf("start the floor: %w", err)
	}

	late := time.AfterFunc(readyTimeout, f.stop)
	defer late.Stop()
	if _, err := bufio.NewReader(stdout).ReadString('\n'); err != nil {
		return nil, errors.Join(errors.New("the floor did not start"), f.close())
	}
	class, err := floorrpc.Info.Call(ctx, f.rpc, rpc.Empty{})
	if want := r.report.Environment.class; err == nil && client.HostClass(class) != want {
		err = fmt.Errorf("the floor runs %v, but Warren runs %v", class, want)
	}
	if err != nil {
		return nil, errors.Join(err, f.close())
	}
	return f, nil
}

func (f *floor) close() error {
	f.rpc.HTTP.CloseIdleConnections()
	f.stop()
	if err := f.cmd.Wait(); err != nil && !errors.Is(err, context.Canceled) {
		return fmt.Errorf("the floor: %w: %s", err, f.stderr.String())
	}
	return nil
}

func (f *floor) reset(ctx context.Context) error {
	_, err := floorrpc.Reset.Call(ctx, f.rpc, rpc.Empty{})
	return err
}

// restored returns a VM in the state of a warm sandbox, which has then run script, if there is one.
func (f *floor) restored(ctx context.Context, script string) (floorrpc.VM, error) {
	launched, err := floorrpc.Launch.Call(ctx, f.rpc, floorrpc.LaunchRequest{Count: 1})
	if err != nil {
		return floorrpc.VM{}, err
	}
	_, err = floorrpc.Restore.Call(ctx, f.rpc, floorrpc.RunRequest{VMs: launched.VMs})
	if err == nil && script != "" {
		_, err = floorrpc.Run.Call(ctx, f.rpc, floorrpc.RunRequest{VMs: launched.VMs, Script: script})
	}
	return launched.VMs[0], err
}

// floorRestore times waiting VMMs from their restore until each has answered firstCommand, and
// then resets the floor.
func (r *run) floorRestore(ctx context.Context, req floorrpc.LaunchRequest) (launch, restore time.Duration, err error) {
	launched, err := floorrpc.Launch.Call(ctx, r.floor.rpc, req)
	if err != nil {
		return 0, 0, err
	}
	r.settle(ctx)
	timing, err := floorrpc.Restore.Call(ctx, r.floor.rpc, floorrpc.RunRequest{VMs: launched.VMs, Script: firstCommand})
	return launched.Elapsed, timing.Elapsed, errors.Join(err, r.floor.reset(ctx))
}

// floorSnapshot times the diff snapshot of a new VM that has run script. The VM runs on.
func (r *run) floorSnapshot(ctx context.Context, script string) (floorrpc.Snapshotted, error) {
	vm, err := r.floor.restored(ctx, script)
	if err != nil {
		return floorrpc.Snapshotted{}, err
	}
	r.settleForWrites(ctx)
	return floorrpc.Snapshot.Call(ctx, r.floor.rpc, vm)
}
