package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestDevRunsSeveralNodesAndHosts(t *testing.T) {
	testsize.OnlyFull(t, "it costs a cold boot")
	d := harness.Start(t, harness.Options{Args: []string{"--nodes", "3", "--hosts", "2"}})
	awaitWhole := func() {
		harness.Eventually(t, func() error {
			nodes, noNodes := d.Client.Nodes(harness.Context(t))
			hosts, noHosts := d.Client.Hosts(harness.Context(t))
			whole := len(nodes) == 3 && len(hosts) == 2 && hosts[0].Ready && hosts[1].Ready
			for _, n := range nodes {
				whole = whole && n.Reachable && n.Role != client.NodeJoining
			}
			if whole {
				return nil
			}
			return errors.Join(noNodes, noHosts, fmt.Errorf("the nodes are %+v, and the hosts %+v", nodes, hosts))
		})
	}
	awaitWhole()
	wantEqual(t, "the endpoints", strings.Count(d.Endpoint, "http://"), 3)
	sb := d.Create(t, client.CreateSandboxRequest{})
	sb.Sh(t, "echo kept > /dev/shm/mark")
	d.Kill(t, harness.Server)
	awaitWhole()

	d.Stop(t)
	fewer := d.Warren(t, "dev", "--data-dir", d.DataDir, "--nodes", "1")
	if fewer.Code == 0 || !strings.Contains(fewer.Stderr, "has 3 nodes") {
		t.Errorf("with fewer nodes: %+v", fewer)
	}
	d.Options.Args = nil
	d.Resume(t)
	awaitWhole()
	_, err := d.Client.Resume(harness.Context(t), sb.ID, client.ResumeRequest{})
	must(t, err)
	wantEqual(t, "the mark", sb.Sh(t, "cat /dev/shm/mark"), "kept")
}
