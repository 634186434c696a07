package firecracker

import (
	"context"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// perSecond returns a bucket that holds a second's tokens. One of size 0 turns a limiter off, whereas a
// patch without the bucket would leave the one that a snapshot has brought.
func perSecond(tokens int64) *models.TokenBucket {
	return &models.TokenBucket{Size: &tokens, RefillTime: new(int64(1000))}
}

func (v *vm) SetRateLimits(ctx context.Context, l hostrpc.RateLimits) error {
	disk := &models.RateLimiter{Bandwidth: perSecond(int64(l.DiskMiBps) << 20), Ops: perSecond(int64(l.DiskIOPS))}
	for i := range storageapi.Drives {
		id := storageapi.DriveFile(i)
		_, err := v.api.PatchGuestDriveByID(operations.NewPatchGuestDriveByIDParamsWithContext(ctx).WithDriveID(id).
			WithBody(&models.PartialDrive{DriveID: &id, RateLimiter: disk}))
		if err != nil {
			return v.failed(ctx, "limit the rate of "+id, err)
		}
	}
	if v.jail.Tap == "" {
		return nil
	}
	network := &models.RateLimiter{Bandwidth: perSecond(int64(l.NetworkMbps) * 1_000_000 / 8)}
	_, err := v.api.PatchGuestNetworkInterfaceByID(operations.NewPatchGuestNetworkInterfaceByIDParamsWithContext(ctx).WithIfaceID(iface).
		WithBody(&models.PartialNetworkInterface{IfaceID: new(iface), RxRateLimiter: network, TxRateLimiter: network}))
	return v.failed(ctx, "limit the rate of the network", err)
}
