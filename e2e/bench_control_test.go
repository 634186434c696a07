package e2e

import (
	"encoding/json"
	"os"
	"os/exec"
	"testing"

	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestTheBenchmarkOfTheControlPlaneGivesItsFigures(t *testing.T) {
	testsize.OnlyFull(t, "it runs seven servers for half a minute")
	if os.Geteuid() != 0 {
		t.Skip("needs root")
	}
	cmd := exec.CommandContext(t.Context(), harness.Bin(t, "warren"), "bench", "control", "--output", "json",
		"--hosts", "5", "--clients", "4", "--images", "3000", "--contents", "10", "--calls", "16", "--samples", "1")
	cmd.Stderr = t.Output()
	out, err := cmd.Output()
	must(t, err)
	var report map[string]any
	must(t, json.Unmarshal(out, &report))
	for _, key := range []string{"ratio", "catalog_ratio", "snapshot_create_p99_ms", "collection_create_p99_ms", "restart_ms", "catch_up_ms", "peak_memory_mib"} {
		if figure, _ := report[key].(float64); figure <= 0 {
			t.Errorf("%s is %v", key, report[key])
		}
	}
}
