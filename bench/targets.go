package bench

import "fmt"

// Target is the bound that one figure of a benchmark should keep.
type Target struct {
	benchmark, key string
	limit          float64
	// atLeast makes the limit a lower one.
	atLeast bool
}

var targets = []Target{
	{"vmm", "pause_ratio", 0.6, false},
	{"vmm", "checkpoint_ratio", 0.6, false},
	{"vmm", "resume_ratio", 1.25, false},
	{"vmm", "start_ratio", 1.1, false},
	{"vmm", "worst_pause_ratio", 1, false},
	{"vmm", "repeat_overhead_ms", 10, false},
	{"start", "overhead_ms", 15, false},
	{"start", "pool_overhead_ms", 10, false},
	{"pause", "ratio", 1.25, false},
	{"pause", "checkpoint_ratio", 1.25, false},
	{"pause", "heavy_disk_ratio", 1.2, false},
	{"pause", "durable_ratio", 1.5, false},
	{"pause", "resume_overhead_ms", 20, false},
	{"resume", "ratio", 1.1, false},
	{"fork", "ratio", 1.1, false},
	{"chain", "ratio", 1.2, false},
	{"cold", "fetched_mib", 100, false},
	{"cold", "sequential_mib_per_second", 100, true},
	{"disk", "ratio", 1.25, false},
	{"density", "overcommit", 10, true},
	{"density", "overcommit_after_resume", 10, true},
	{"scale", "ratio", 1.1, false},
	{"scale", "large_guest_pause_ratio", 1.25, false},
	{"control", "ratio", 5, false},
	{"control", "catalog_ratio", 1.2, false},
}

// TargetOf returns the target of a benchmark's figure, if it has one.
func TargetOf(benchmark, key string) (Target, bool) {
	for _, t := range targets {
		if t.benchmark == benchmark && t.key == key {
			return t, true
		}
	}
	return Target{}, false
}

func (t Target) met(value float64) bool {
	if t.atLeast {
		return value >= t.limit
	}
	return value <= t.limit
}

// Verdict says whether the figure of each run keeps the bound.
func (t Target) Verdict(values ...float64) string {
	met := 0
	for _, v := range values {
		if t.met(v) {
			met++
		}
	}
	verdict, count := "met", met
	if met < len(values) {
		verdict, count = "missed", len(values)-met
	}
	if len(values) == 1 {
		return verdict
	}
	return fmt.Sprintf("%s in %d of %d", verdict, count, len(values))
}

func (t Target) String() string {
	if t.atLeast {
		return fmt.Sprint("≥ ", t.limit)
	}
	return fmt.Sprint("≤ ", t.limit)
}
