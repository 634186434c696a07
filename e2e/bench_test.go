package e2e

import (
	"encoding/json"
	"os"
	"os/exec"
	"testing"

	"github.com/warren-vm/warren/bench"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testnet"
)

func TestEveryBenchmarkRunsOnThisDriver(t *testing.T) {
	if os.Getenv("WARREN_TEST_VMM") == "" {
		t.Skip("it boots a Warren for each benchmark; it runs when WARREN_TEST_VMM names a driver, as in the lab")
	}
	testnet.Require(t)
	for _, b := range bench.All() {
		if !b.HasVMs() {
			continue
		}
		t.Run(b.Name, func(t *testing.T) {
			if b.Name == bench.VMMName && harness.VMM() != "firecracker" {
				t.Skip("it measures Firecracker")
			}
			cmd := exec.CommandContext(t.Context(), harness.Bin(t, "warren"), "bench", "all", "--only", b.Name,
				"--small", "--samples", "1", "--vmm", harness.VMM(), "--output", "json")
			cmd.Stderr = t.Output()
			out, err := cmd.Output()
			must(t, err)
			var suite bench.Suite
			var results bench.Results
			var report struct {
				Series      map[string]bench.Summary
				Environment bench.Environment
			}
			must(t, json.Unmarshal(out, &suite))
			must(t, results.Add(&suite))
			must(t, json.Unmarshal(suite.Benchmarks[b.Name], &report))
			if b.Name != bench.EgressName {
				wantEqual(t, "the VMM", report.Environment.VMM, harness.VMM())
			}
			for name, s := range report.Series {
				if s.Samples == 0 || s.Unit == "ms" && s.P50 <= 0 {
					t.Errorf("the series %s has %d samples, with a median of %v", name, s.Samples, s.P50)
				}
			}
			t.Log(results.Markdown())
		})
	}
}
