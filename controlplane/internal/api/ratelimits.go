package api

import (
	"cmp"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	maxRateLimit = 1_000_000
	minDiskIOPS  = 10
)

// readRateLimits also refuses limits that no host could enforce. templateID is a pool's, and empty for a template.
func readRateLimits(r request, l client.RateLimits, templateID string) (hostrpc.RateLimits, error) {
	if err := cmp.Or(
		checkRange("max_network_mbps", cmp.Or(l.MaxNetworkMbps, 1), 1, maxRateLimit),
		checkRange("max_disk_mb_per_second", cmp.Or(l.MaxDiskMBPerSecond, 1), 1, maxRateLimit),
		checkRange("max_disk_iops", cmp.Or(l.MaxDiskIOPS, minDiskIOPS), minDiskIOPS, maxRateLimit),
	); err != nil {
		return hostrpc.RateLimits{}, err
	}
	limits := hostrpc.RateLimits{NetworkMbps: int32(l.MaxNetworkMbps), DiskMiBps: int32(l.MaxDiskMBPerSecond), DiskIOPS: int32(l.MaxDiskIOPS)}
	return limits, r.leader.Sandboxes.CheckRateLimits(r.team, templateID, limits)
}

func wireRateLimits(l hostrpc.RateLimits) client.RateLimits {
	return client.RateLimits{MaxNetworkMbps: int(l.NetworkMbps), MaxDiskMBPerSecond: int(l.DiskMiBps), MaxDiskIOPS: int(l.DiskIOPS)}
}
