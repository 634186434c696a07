package client

// RateLimits bound the traffic of each sandbox of a template or a pool. Zero sets no bound. Where several apply
// to a sandbox, the lowest holds.
type RateLimits struct {
	// MaxNetworkMbps is in megabits a second, for each direction. Commands, files and volumes count too. Hosts on
	// QEMU cannot enforce it.
	MaxNetworkMbps int `json:"max_network_mbps,omitempty"`
	// MaxDiskMBPerSecond is in MiB a second, for each drive's reads and writes together.
	MaxDiskMBPerSecond int `json:"max_disk_mb_per_second,omitempty"`
	// MaxDiskIOPS is in operations a second, for each drive's reads and writes together. It is at least 10.
	MaxDiskIOPS int `json:"max_disk_iops,omitempty"`
}
