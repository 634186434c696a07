package e2e

import (
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestARequestsIDIsInTheAuditLogAndInTheLogsOfServerAndHost(t *testing.T) {
	d := harness.Shared(t)
	sb := createServed(t, d)
	log, err := d.Client.Audit(t.Context(), client.AuditFilter{})
	must(t, err)
	var id string
	for _, e := range log.Items {
		if e.Made == sb.ID {
			id = e.RequestID
		}
	}
	harness.Eventually(t, func() error {
		for _, line := range []string{`msg=request request=` + id + ` .* made=` + sb.ID, `msg=call method=\S*start .* request=` + id + `\n`} {
			if !regexp.MustCompile(line).MatchString(d.Log()) {
				return fmt.Errorf("no line of the logs matches %q", line)
			}
		}
		return nil
	})
}

// hostMetricsAddress reads it from a log in JSON.
func hostMetricsAddress(t *testing.T, d *harness.Dev) string {
	address := regexp.MustCompile(`"msg":"serving metrics","address":"(.+?)"`).FindStringSubmatch(d.Log())
	if address == nil {
		t.Fatal("hostd does not say where it serves metrics")
	}
	return address[1]
}

func TestAHostServesMetricsAndProbes(t *testing.T) {
	testsize.OnlyFull(t, "it boots an instance of its own")
	d := harness.Start(t, harness.Options{Env: []string{"WARREN_METRICS_LISTEN=127.0.0.1:0", "WARREN_LOG_FORMAT=json"}})
	_, err := d.Client.CreateSandbox(t.Context(), client.CreateSandboxRequest{})
	must(t, err)
	address := hostMetricsAddress(t, d)
	get := func(path string) string {
		req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+address+path, nil)
		must(t, err)
		res, err := http.DefaultClient.Do(req)
		must(t, err)
		defer res.Body.Close()
		body, err := io.ReadAll(res.Body)
		must(t, err)
		return string(body)
	}
	harness.Eventually(t, func() error {
		if ready := get("/readyz"); ready != "ok\n" {
			return fmt.Errorf("the host is not ready: %s", ready)
		}
		metrics := get("/metrics")
		for _, want := range []string{"warren_host_vms 1\n", "warren_host_volume_server_up 1\n", `start",outcome="ok"} 1`, `start",phase="identity"} 1`, "warren_host_store_uploaded_bytes_total "} {
			if !strings.Contains(metrics, want) {
				return fmt.Errorf("the metrics lack %q", want)
			}
		}
		return nil
	})
}
