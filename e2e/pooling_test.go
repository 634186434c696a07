package e2e

import (
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
)

// opened returns how many TCP connections the network with these statistics has made, or accepted.
func opened(t *testing.T, snmp, column string) string {
	var names []string
	for line := range strings.Lines(snmp) {
		if fields := strings.Fields(line); len(fields) > 0 && fields[0] == "Tcp:" {
			for i, name := range names {
				if name == column {
					return fields[i]
				}
			}
			names = fields
		}
	}
	t.Fatalf("there is no %s in:\n%s", column, snmp)
	return ""
}

// Work in the background can open a connection, so one round without any is the proof.
func TestTrafficReusesItsConnectionsAllTheWayToTheGuest(t *testing.T) {
	sb := harness.Shared(t).Create(t, client.CreateSandboxRequest{})
	sb.Agent.HTTP = &http.Client{Transport: &http.Transport{}}
	defer sb.Agent.HTTP.CloseIdleConnections()
	connections := func() string {
		guest := sb.Sh(t, "cat /proc/net/snmp")
		host, err := os.ReadFile("/proc/net/snmp")
		must(t, err)
		return opened(t, string(host), "ActiveOpens") + " on the host, " + opened(t, guest, "PassiveOpens") + " in the guest"
	}
	ctx, counts := harness.Context(t), []string{connections()}
	for round := range 5 {
		must(t, sb.Agent.Health(ctx))
		must(t, sb.Agent.WriteFile(ctx, "", "/tmp/file", strings.NewReader(strings.Repeat("x", 100_000))))
		file, err := sb.Agent.ReadFile(ctx, "", "/tmp/file")
		must(t, err)
		_, err = io.Copy(io.Discard, file)
		must(t, err)
		must(t, file.Close())
		if counts = append(counts, connections()); counts[round+1] == counts[round] {
			return
		}
	}
	t.Errorf("every round opened connections: %q", counts)
}
