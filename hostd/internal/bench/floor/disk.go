package floor

import (
	"context"
	"fmt"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/bench/diskload"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/block"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

func (f *floor) output(ctx context.Context, req floorrpc.OutputRequest) (string, error) {
	if req.ID < 0 || req.ID >= len(f.guests) {
		return "", fmt.Errorf("no such VM: %d", req.ID)
	}
	var stdout, stderr strings.Builder
	exit, err := f.guests[req.ID].agent().Run(ctx, envd.Shell(req.Script), &stdout, &stderr)
	if err == nil && exit.Code != 0 {
		err = fmt.Errorf("%q: %s: %s", req.Script, exit.Status, stderr.String())
	}
	return stdout.String(), err
}

// storageTimer measures the storage server with no VM in the way.
type storageTimer struct {
	served slot.ServedFiles
	base   string // a capture

	layered string // base, with a drive that has grown by target's areas
	target  diskload.Target
}

func (t *storageTimer) time(ctx context.Context, load floorrpc.DiskLoad) (map[string]floorrpc.DiskTimes, error) {
	if t.layered == "" {
		if err := t.makeLayers(ctx, load); err != nil {
			return nil, fmt.Errorf("make the layers: %w", err)
		}
	}
	support, err := storageapi.DescribeBlock.Call(ctx, t.served.Client, rpc.Empty{})
	if err != nil {
		return nil, err
	}
	fronts := []storageapi.Block{storageapi.FUSE}
	if support.NoUblk == "" {
		fronts = append(fronts, storageapi.Ublk)
	}
	times := map[string]floorrpc.DiskTimes{}
	for _, front := range fronts {
		served := t.served
		served.Block = front
		if err := block.WithSlot(ctx, served, storageapi.AttachRequest{Capture: t.layered}, func(_ storageapi.Slot, drive string) (err error) {
			t.target.Path = drive
			times[string(front)], err = t.target.Measure()
			return err
		}); err != nil {
			return nil, err
		}
	}
	return times, nil
}

// makeLayers makes the layered capture. It does not clean up, since the benchmark removes the whole host.
func (t *storageTimer) makeLayers(ctx context.Context, load floorrpc.DiskLoad) error {
	client := t.served.Client
	base, err := storageapi.Describe.Call(ctx, client, hostrpc.CaptureRef{Capture: t.base})
	if err != nil {
		return err
	}
	t.target = diskload.Target{Offset: base.DiskBytes, AreaBytes: int64(load.AreaMiB) << 20, Threads: true}
	grown := storageapi.AttachRequest{Capture: t.base, DiskBytes: base.DiskBytes + diskload.Areas*t.target.AreaBytes}
	return block.WithSlot(ctx, t.served, grown, func(s storageapi.Slot, drive string) error {
		t.target.Path = drive
		for layer := range load.Layers {
			t.layered = storageapi.NewScratchID()
			err := t.target.WriteLayer(layer, load.Layers)
			if err == nil {
				_, err = storageapi.BeginCapture.Call(ctx, client, storageapi.BeginCaptureRequest{Slot: s, DiskOnly: true})
			}
			if err == nil {
				_, err = storageapi.Seal.Call(ctx, client, s)
			}
			if err == nil {
				_, err = storageapi.Commit.Call(ctx, client, storageapi.CommitRequest{Slot: s, Capture: t.layered})
			}
			if err == nil {
				_, err = hostrpc.WaitDurable.Call(ctx, client, hostrpc.CaptureRef{Capture: t.layered})
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}
