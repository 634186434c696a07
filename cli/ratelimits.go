package cli

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/pflag"

	"github.com/warren-vm/warren/controlplane/client"
)

// addRateLimitFlags is for the commands that make a template.
func addRateLimitFlags(flags *pflag.FlagSet, l *client.RateLimits) {
	flags.IntVar(&l.MaxNetworkMbps, "max-network-mbps", 0, "limit each sandbox's network, in each direction, to this many `megabits` a second")
	flags.IntVar(&l.MaxDiskMBPerSecond, "max-disk-mb-per-second", 0, "limit each of a sandbox's drives to this many `MiB` a second")
	flags.IntVar(&l.MaxDiskIOPS, "max-disk-iops", 0, "limit each of a sandbox's drives to this many `operations` a second")
}

// withRateLimits returns the limits that a template had, but for those that are given.
func withRateLimits(had, given client.RateLimits) client.RateLimits {
	return client.RateLimits{
		MaxNetworkMbps:     cmp.Or(given.MaxNetworkMbps, had.MaxNetworkMbps),
		MaxDiskMBPerSecond: cmp.Or(given.MaxDiskMBPerSecond, had.MaxDiskMBPerSecond),
		MaxDiskIOPS:        cmp.Or(given.MaxDiskIOPS, had.MaxDiskIOPS),
	}
}

func rateLimitsCell(l client.RateLimits) string {
	var bounds []string
	for i, n := range []int{l.MaxNetworkMbps, l.MaxDiskMBPerSecond, l.MaxDiskIOPS} {
		if n != 0 {
			bounds = append(bounds, fmt.Sprint(n, []string{"Mbit/s", "MiB/s", "IOPS"}[i]))
		}
	}
	return strings.Join(bounds, ",")
}
