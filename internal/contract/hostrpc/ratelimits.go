package hostrpc

import (
	"cmp"
	"maps"
	"strings"
)

// RateLimits bound a VM's traffic, through its VMM's rate limiters. A zero field sets no bound. The JSON is
// also a stored format.
type RateLimits struct {
	// NetworkMbps is in millions of bits a second, for each direction.
	NetworkMbps int32 `json:"network_mbps,omitempty"`
	// DiskMiBps and DiskIOPS are for each drive, and for its reads and writes together.
	DiskMiBps int32 `json:"disk_mibps,omitempty"`
	DiskIOPS  int32 `json:"disk_iops,omitempty"`
}

// IsZero reports whether there is no bound.
func (l RateLimits) IsZero() bool { return l == RateLimits{} }

// Or takes from other each bound that l does not set.
func (l RateLimits) Or(other RateLimits) RateLimits {
	return RateLimits{cmp.Or(l.NetworkMbps, other.NetworkMbps), cmp.Or(l.DiskMiBps, other.DiskMiBps), cmp.Or(l.DiskIOPS, other.DiskIOPS)}
}

// Tightest returns the lower of each bound.
func (l RateLimits) Tightest(other RateLimits) RateLimits {
	lower := func(a, b int32) int32 {
		if a == 0 || b == 0 {
			return max(a, b)
		}
		return min(a, b)
	}
	return RateLimits{lower(l.NetworkMbps, other.NetworkMbps), lower(l.DiskMiBps, other.DiskMiBps), lower(l.DiskIOPS, other.DiskIOPS)}
}

// enforces begins the name of a label that a host reports for each limit that it can enforce. A host that does
// not know a limit would ignore it, and so must never be chosen. No operator's label has a space.
const enforces = "enforces "

// AddLabels gives labels one for each bound that is set: those that a host needs in order to enforce the limits.
func (l RateLimits) AddLabels(labels Labels) Labels {
	if l.IsZero() {
		return labels
	}
	all := Labels{}
	maps.Copy(all, labels)
	for name, bound := range map[string]int32{"max_network_mbps": l.NetworkMbps, "max_disk_mb_per_second": l.DiskMiBps, "max_disk_iops": l.DiskIOPS} {
		if bound != 0 {
			all[enforces+name] = "yes"
		}
	}
	return all
}

// Unenforced returns the name, as users know it, of a limit that a host with the labels cannot enforce, or "".
func (l RateLimits) Unenforced(labels Labels) (name string) {
	for label := range l.AddLabels(nil) {
		if labels[label] == "" {
			name = max(name, strings.TrimPrefix(label, enforces))
		}
	}
	return name
}

// Given returns the labels that an operator has given, without those of RateLimits.AddLabels.
func (l Labels) Given() Labels {
	given := maps.Clone(l)
	maps.DeleteFunc(given, func(name, _ string) bool { return strings.HasPrefix(name, enforces) })
	return given
}
