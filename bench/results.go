package bench

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
)

// Results holds saved runs on one machine.
type Results struct {
	// machine is described by the first result that ran VMs, or else by the first.
	machine  Environment
	tiny     Environment // of the benchmark vmm, if it ran
	versions []string
	runs     map[string][]result
	failures []string
}

// result is a Report that was read back.
type result struct {
	Benchmark   string             `json:"benchmark"`
	Samples     int                `json:"samples"`
	Small       bool               `json:"small"`
	Series      map[string]Summary `json:"series"`
	Environment Environment        `json:"environment"`

	figures map[string]Figure
}

// ReadResults reads files that hold the JSON of one benchmark or of a suite.
func ReadResults(paths []string) (*Results, error) {
	all := new(Results)
	for _, path := range paths {
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		var s Suite
		if err = json.Unmarshal(data, &s); err == nil {
			if s.Benchmark != suiteName {
				s.Benchmarks = map[string]json.RawMessage{s.Benchmark: data}
			}
			err = all.Add(&s)
		}
		if err != nil {
			return nil, fmt.Errorf("read the results in %s: %w", path, err)
		}
	}
	return all, nil
}

// Add takes in a suite's results and failures.
func (all *Results) Add(s *Suite) error {
	if s.Format > suiteFormat {
		return errors.New("a later release of Warren wrote them")
	}
	for _, name := range inOrder(s.Benchmarks) {
		if err := all.add(s.Benchmarks[name]); err != nil {
			return err
		}
	}
	for _, name := range inOrder(s.Failures) {
		all.failures = append(all.failures, name+": "+s.Failures[name])
	}
	return nil
}

func (all *Results) add(data []byte) error {
	res := result{figures: map[string]Figure{}}
	var fields map[string]json.RawMessage
	if err := cmp.Or(json.Unmarshal(data, &res), json.Unmarshal(data, &fields)); err != nil {
		return err
	}
	for field, raw := range fields {
		if key, ok := strings.CutSuffix(field, "_ci95"); ok {
			var value float64
			var bounds [2]float64
			if err := cmp.Or(json.Unmarshal(fields[key], &value), json.Unmarshal(raw, &bounds)); err != nil {
				return fmt.Errorf("the figure %q: %w", key, err)
			}
			res.figures[key] = Figure{key, value, bounds[0], bounds[1]}
		}
	}
	if res.Benchmark == "" || len(res.figures) == 0 {
		return errors.New("that is not the output of `warren bench NAME --output json`")
	}

	e := res.Environment
	if res.Benchmark == VMMName { // which runs Firecracker even on a machine whose sandboxes are emulated
		if all.tiny.VMM != "" && all.tiny.vmm() != e.vmm() {
			return fmt.Errorf("they are from %s, but earlier ones are from %s", e, all.tiny)
		}
		all.tiny, e.VMM = e, ""
	}
	if len(all.runs) == 0 {
		all.machine, all.runs = e, map[string][]result{}
	}
	m := all.machine
	if e.CPU != m.CPU || e.CPUCount != m.CPUCount || e.Emulated != m.Emulated || e.VMM != "" && m.VMM != "" && e.vmm() != m.vmm() {
		return fmt.Errorf("they are from %s, but earlier ones are from %s; a report is of one machine and one VMM", e, m)
	}
	if m.VMM == "" {
		all.machine = e
	}
	if !slices.Contains(all.versions, e.Warren) {
		all.versions = append(all.versions, e.Warren)
	}
	all.runs[res.Benchmark] = append(all.runs[res.Benchmark], res)
	return nil
}

// inOrder returns the names of benchmarks as All has them, and then any others.
func inOrder[T any](byName map[string]T) (names []string) {
	rank := map[string]int{}
	known := All()
	for i, b := range known {
		rank[b.Name] = i - len(known)
	}
	for name := range byName {
		names = append(names, name)
	}
	slices.SortFunc(names, func(a, b string) int { return cmp.Or(rank[a]-rank[b], strings.Compare(a, b)) })
	return names
}

// values returns a figure of each run that has it.
func (all *Results) values(benchmark, key string) (values []float64) {
	for _, res := range all.runs[benchmark] {
		if f, ok := res.figures[key]; ok {
			values = append(values, f.Value)
		}
	}
	return values
}

// samples returns a series' values from all runs.
func (all *Results) samples(benchmark, series string) (values []float64) {
	for _, res := range all.runs[benchmark] {
		values = append(values, res.Series[series].Values...)
	}
	return values
}

func (all *Results) small(benchmark string) bool {
	return slices.ContainsFunc(all.runs[benchmark], func(res result) bool { return res.Small })
}

// verdict judges a figure that has a target.
func (all *Results) verdict(t Target) string {
	if all.small(t.benchmark) {
		return "not judged"
	}
	return t.Verdict(all.values(t.benchmark, t.key)...)
}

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
	{"egress", "overhead_ms", 1, false},
	{"egress", "throughput_ratio", 1.5, false},
	{"docker", "overhead_ms", 10, false},
	{"disk", "ratio", 1.25, false},
	{"density", "overcommit", 10, true},
	{"density", "overcommit_after_resume", 10, true},
	{"scale", "ratio", 1.1, false},
	{"scale", "large_guest_pause_ratio", 1.25, false},
	{"control", "ratio", 5, false},
	{"control", "catalog_ratio", 1.2, false},
	{"fleet", "loaded_ratio", 2, false},
	{"fleet", "leader_cpu_ms_per_create", 0.5, false},
	{"fleet", "leader_idle_cores", 0.25, false},
	{"fleet", "peak_memory_mib", 4096, false},
	{"fleet", "failover_ms", 5000, false},
	{"fleet", "mass_pause_ratio", 1.5, false},
	{"fleet", "collection_requests_ratio", 1.2, false},
	{"fleet", "elections", 0, false},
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
