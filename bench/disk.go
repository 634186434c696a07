package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/warren-vm/warren/cli/dev"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
)

const (
	// The load generator is a copy of warren-hostd, so the guest needs nothing from a network.
	loadProgram = "/var/tmp/warren-hostd"
	loadFile    = "/var/tmp/load"
	// batch is the number of requests that a series gives the time of, so that its milliseconds are
	// the microseconds of one request.
	batch = 1000
)

// diskBench times a guest's direct reads and writes.
type diskBench struct{ *run }

func measureDisk(ctx context.Context, r *run) error {
	b := diskBench{r}
	load := floorrpc.DiskLoad{AreaMiB: r.size(4, 64), Layers: r.size(2, 20)}
	script := fmt.Sprintf("%s disk-load %s --area-mib %d", loadProgram, loadFile, load.AreaMiB)
	layered, err := b.layeredSnapshot(ctx, script, load)
	if err != nil {
		return err
	}
	r.template.ID, r.template.CaptureID = layered.ID, layered.CaptureID // both sides start from it
	return r.withFloor(ctx, func(ctx context.Context, _ *run) error { return b.compareDisks(ctx, script, load) })
}

func (b diskBench) compareDisks(ctx context.Context, script string, load floorrpc.DiskLoad) error {
	var times floorrpc.DiskTimes
	note := func(keep record, prefix, output string) error {
		if err := json.Unmarshal([]byte(output), &times); err != nil || len(times) == 0 {
			return fmt.Errorf("the load generator printed %.200q", output)
		}
		for _, name := range slices.Sorted(maps.Keys(times)) {
			keep(prefix+name, batch*times[name])
		}
		return nil
	}
	// Each sample has a new guest, so that its reads come from the layers and its writes are first writes.
	inSandbox := func(ctx context.Context, keep record) error {
		return b.withSandbox(ctx, firstCommand, func(sb client.Sandbox) error {
			b.settleForWrites(ctx)
			output, err := b.output(ctx, sb, script)
			if err != nil {
				return err
			}
			return note(keep, "", output)
		})
	}
	onFloor := func(ctx context.Context, keep record) error {
		vm, err := b.floor.restored(ctx, firstCommand)
		if err != nil {
			return err
		}
		b.settleForWrites(ctx)
		output, err := floorrpc.Output.Call(ctx, b.floor.rpc, floorrpc.OutputRequest{VM: vm, Script: script})
		if err := errors.Join(err, b.floor.reset(ctx)); err != nil {
			return err
		}
		return note(keep, "floor_", output)
	}
	if err := b.alternate(ctx, "round", inSandbox, onFloor); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(times)) {
		b.report.compare(name+"_ratio", medianRatio, name, "floor_"+name)
	}
	b.report.leadWithWorst("ratio")
	return b.timeStorageServer(ctx, load)
}

// layeredSnapshot returns a snapshot in which the load's first area is spread over its layers.
func (b diskBench) layeredSnapshot(ctx context.Context, script string, load floorrpc.DiskLoad) (snapshot client.Snapshot, err error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	hostd, err := dev.FindHostd()
	if err != nil {
		return snapshot, err
	}
	program, err := os.Open(hostd)
	if err != nil {
		return snapshot, err
	}
	defer program.Close()
	// Written zeros are blocks of the guest's file system, and holes beneath it.
	blank := fmt.Sprintf("dd if=/dev/zero of=%s bs=1M count=%d oflag=direct status=none && echo done", loadFile, 4*load.AreaMiB)
	err = b.withSandbox(ctx, blank, func(sb client.Sandbox) error {
		b.say("copying the load generator into a guest")
		if err := b.agent(sb).WriteFile(ctx, "", loadProgram, program); err != nil {
			return err
		}
		for layer := range load.Layers {
			b.say("layer %d/%d", layer+1, load.Layers)
			if _, err := b.output(ctx, sb, fmt.Sprintf("chmod +x %s && %s --layer %d --layers %d && sync", loadProgram, script, layer, load.Layers)); err != nil {
				return err
			}
			if snapshot, err = b.api.CreateSnapshot(ctx, sb.ID, client.CreateSnapshotRequest{}); err != nil {
				return err
			}
		}
		return nil
	})
	return snapshot, err
}

// timeStorageServer gives the storage server the same load from the host.
func (b diskBench) timeStorageServer(ctx context.Context, load floorrpc.DiskLoad) error {
	for round := range b.Samples + 1 {
		b.say("the storage server alone %d/%d", round, b.Samples)
		b.settleForWrites(ctx)
		fronts, err := floorrpc.TimeDrives.Call(ctx, b.floor.rpc, load)
		if err != nil {
			return err
		}
		if round == 0 {
			continue
		}
		for _, front := range slices.Sorted(maps.Keys(fronts)) {
			for _, name := range slices.Sorted(maps.Keys(fronts[front])) {
				b.report.add("host_"+front+"_"+name, "IOPS", float64(time.Second)/float64(fronts[front][name]))
			}
		}
	}
	return nil
}
