package microvm

import (
	"context"
	"fmt"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// SetRateLimits replaces the guest's limits. It must not overlap a Capture. For a guest that has none and gets
// none, it asks nothing of the VMM.
func (v *VM) SetRateLimits(ctx context.Context, limits hostrpc.RateLimits) error {
	if limits.IsZero() && !v.Meta.RateLimited || v.rateLimits != nil && *v.rateLimits == limits {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	v.Meta.RateLimited, v.rateLimits = true, nil
	if err := v.slot.VM.SetRateLimits(ctx, limits); err != nil {
		return fmt.Errorf("set the rate limits: %w", err)
	}
	v.Meta.RateLimited, v.rateLimits = !limits.IsZero(), &limits
	return nil
}
