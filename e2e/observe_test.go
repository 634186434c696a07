package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/harness"
)

func TestMetricsAndLogsDescribeTheGuest(t *testing.T) {
	d := harness.Shared(t)
	sb := createServed(t, d)
	const script = `: "50% é '$(true)'"; while :; do :; done >/dev/null 2>&1 & exit 3`
	wantEqual(t, "the exit code", sb.Run(t, harness.Script("", script)).Code, 3)

	var logs struct {
		LogEntries []struct{ Fields map[string]string }
	}
	callE2B(t, d, http.MethodGet, "/sandboxes/"+sb.ID+"/logs", "", &logs)
	var got []string
	for _, e := range logs.LogEntries {
		if e.Fields["logger"] == "process" {
			got = append(got, e.Fields["command"]+e.Fields["exitCode"])
		}
	}
	wantEqual(t, "the commands in the log, without the template's", strings.Join(got, "\n"), "/bin/sh -c "+script+"\n3")

	harness.Eventually(t, func() error {
		var metrics []struct{ CPUUsedPct, MemUsed, MemTotal, DiskUsed, DiskTotal float64 }
		callE2B(t, d, http.MethodGet, "/sandboxes/"+sb.ID+"/metrics", "", &metrics)
		m := metrics[len(metrics)-1]
		if m.CPUUsedPct < 1 || m.MemUsed <= 0 || m.MemUsed >= m.MemTotal || m.MemTotal > servedMemoryMiB<<20 || m.DiskUsed <= 0 || m.DiskUsed >= m.DiskTotal {
			return fmt.Errorf("a spinning guest has %+v", m)
		}
		return nil
	})
}
