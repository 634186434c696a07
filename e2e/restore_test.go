package e2e

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
)

func TestClusterSurvivesWrongStoresAndADrill(t *testing.T) {
	c := startCluster(t, harness.ClusterOptions{Nodes: 1, Hosts: 1})
	var drill *harness.Cluster
	underLoad(t, c, "hosts with other stores join", func(t *testing.T, load *harness.Load) { testWrongStores(t, c, load) })
	underLoad(t, c, "a backup is restored on the live bucket", func(t *testing.T, _ *harness.Load) { drill = testDrill(t, c) })
	if drill == nil {
		return
	}
	drill.Warren(t, "cluster", "store", "confirm").OK(t)
	if r := c.Warren(t, "cluster", "collect"); r.Code == 0 || !strings.Contains(r.Stderr, "may not delete") {
		t.Errorf("after the confirmation, the former cluster's collection gave %+v", r)
	}
	for _, h := range c.Hosts {
		h.Kill(t)
		drill.Warren(t, "host", "remove", h.ID).OK(t)
	}
	drill.Warren(t, "cluster", "collect").OK(t)
	drill.Warren(t, "cluster", "verify").OK(t)
}

func testWrongStores(t *testing.T, c *harness.Cluster, load *harness.Load) {
	sb := marked(t, c, "kept", client.PauseRequest{WaitDurable: true})
	for _, store := range []string{c.Store.URL("typo"), t.TempDir()} {
		h := c.AddHost(t, "--store", store)
		why := "is not the cluster's"
		if list := c.Warren(t, "host", "list").OK(t); !strings.Contains(list, store) || !strings.Contains(list, why) {
			t.Errorf("the hosts are\n%s", list)
		}
		harness.Eventually(t, func() error {
			if r := c.Warren(t, "doctor", "--vmm", harness.VMM(), "--data-dir", h.DataDir); r.Code == 0 || !strings.Contains(r.Stdout, why) {
				return fmt.Errorf("doctor gave %+v", r)
			}
			return nil
		})
		load.AwaitProgress(t)
		c.Warren(t, "cluster", "collect").OK(t)
		c.Warren(t, "cluster", "verify").OK(t)
		wantEqual(t, "the sandbox's host", resumeMarked(t, c, sb, "kept").Host, c.Hosts[0].ID)
		_, err := c.Client.Pause(harness.Context(t), sb.ID, client.PauseRequest{WaitDurable: true})
		must(t, err)
		h.Kill(t)
		must(t, c.Client.RemoveHost(harness.Context(t), h.ID))
		c.Hosts = slices.DeleteFunc(c.Hosts, func(other *harness.Host) bool { return other == h })
	}
}

// testDrill returns the restored cluster, which is not confirmed.
func testDrill(t *testing.T, c *harness.Cluster) *harness.Cluster {
	older := marked(t, c, "older", client.PauseRequest{WaitDurable: true})
	file := filepath.Join(t.TempDir(), "warren.backup")
	c.Warren(t, "cluster", "backup", file).OK(t)
	newer := marked(t, c, "newer", client.PauseRequest{WaitDurable: true})

	drill := c.Restore(t, file)
	resumeMarked(t, drill, older, "older")
	if r := drill.Warren(t, "cluster", "collect"); r.Code == 0 || !strings.Contains(r.Stderr, "store confirm") {
		t.Errorf("the drill's collection gave %+v", r)
	}
	c.Warren(t, "cluster", "verify").OK(t)
	resumeMarked(t, c, newer, "newer")
	must(t, c.Client.DeleteSandbox(harness.Context(t), newer.ID))
	result, err := c.Client.Collect(harness.Context(t))
	if must(t, err); result.Objects == 0 {
		t.Error("the live cluster collects nothing")
	}
	return drill
}
