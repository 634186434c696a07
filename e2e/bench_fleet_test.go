package e2e

import (
	"encoding/json"
	"os"
	"os/exec"
	"testing"

	"github.com/warren-vm/warren/testkit/harness"
)

func TestTheBenchmarkOfAFleetGivesItsFigures(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root")
	}
	t.Parallel() // it mostly waits for elections and reports
	cmd := exec.CommandContext(t.Context(), harness.Bin(t, "warren"), "bench", "fleet", "--small", "--samples", "1", "--output", "json")
	cmd.Stderr = t.Output()
	out, err := cmd.Output()
	must(t, err)
	var report map[string]any
	must(t, json.Unmarshal(out, &report))
	for _, key := range []string{
		"loaded_ratio", "leader_cpu_ms_per_create", "leader_idle_cores", "peak_memory_mib", "failover_ms", "mass_pause_ratio", "collection_requests_ratio",
	} {
		if figure, _ := report[key].(float64); figure <= 0 {
			t.Errorf("%s is %v", key, report[key])
		}
	}
	if _, ok := report["elections"].(float64); !ok {
		t.Errorf("elections is %v", report["elections"])
	}
	for key, want := range map[string]float64{"hosts": 3, "running_sandboxes": 60, "paused_sandboxes": 90, "images": 200} {
		if report[key] != want {
			t.Errorf("%s is %v, want %v", key, report[key], want)
		}
	}
}
