package qemu

import (
	"context"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

func (v *vm) SetRateLimits(ctx context.Context, l hostrpc.RateLimits) error {
	if l.NetworkMbps != 0 {
		return rpc.Errorf(rpc.Invalid, "max_network_mbps cannot be enforced, since QEMU has no rate limiter for the network")
	}
	for i := range storageapi.Drives {
		// QEMU wants all six numbers, and takes 0 for no bound.
		if err := v.qmp.run(ctx, "block_set_io_throttle", map[string]any{
			"device": storageapi.DriveFile(i),
			"bps":    int64(l.DiskMiBps) << 20, "bps_rd": 0, "bps_wr": 0,
			"iops": l.DiskIOPS, "iops_rd": 0, "iops_wr": 0,
		}, nil); err != nil {
			return err
		}
	}
	return nil
}
