package e2e

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

// startCluster runs three nodes and two hosts, each in its own network namespace.
func startCluster(t *testing.T, opts harness.ClusterOptions) *harness.Cluster {
	t.Helper()
	testsize.OnlyFull(t, "a cluster costs a cold boot and minutes of load")
	return harness.StartCluster(t, opts)
}

// underLoad is a subtest that brings about a fault, and repairs it, while a load runs.
func underLoad(t *testing.T, c *harness.Cluster, name string, fault func(*testing.T, *harness.Load)) {
	t.Run(name, func(t *testing.T) {
		load := c.StartLoad(t, "base")
		fault(t, load)
		c.AwaitWhole(t)
		load.AwaitProgress(t)
		load.Check(t)
	})
}

func others(c *harness.Cluster, n *harness.Node) []*harness.Node {
	return slices.DeleteFunc(slices.Clone(c.Nodes), func(other *harness.Node) bool { return other == n })
}

func TestClusterSurvivesItsNodes(t *testing.T) {
	// Hosts and nodes renew their certificates many times during the test.
	c := startCluster(t, harness.ClusterOptions{ServerArgs: []string{"--cert-lifetime", "2m"}})

	for _, role := range []struct {
		name string
		pick func(testing.TB) *harness.Node
	}{{"leader", c.Leader}, {"follower", c.Follower}} {
		underLoad(t, c, "kill of the "+role.name, func(t *testing.T, load *harness.Load) {
			n := role.pick(t)
			n.Kill(t)
			c.LogRecovery(t, time.Now(), others(c, n)...)
			load.AwaitProgress(t)
			n.Start(t)
		})
	}
	underLoad(t, c, "partition of the leader", func(t *testing.T, load *harness.Load) {
		n := c.Leader(t)
		n.Partition(t)
		c.LogRecovery(t, time.Now(), others(c, n)...)
		if _, err := n.Client.Sandboxes(harness.Context(t), client.SandboxFilter{}); !errors.Is(err, client.ErrUnavailable) {
			t.Errorf("the leader that was cut off answers a listing with %v", err)
		}
		load.AwaitProgress(t)
		n.Heal(t)
	})
	underLoad(t, c, "restart of every daemon", func(t *testing.T, _ *harness.Load) {
		for _, n := range c.Nodes {
			n.Kill(t)
		}
		for _, h := range c.Hosts {
			h.KillHostd(t)
		}
		began := time.Now()
		for _, h := range c.Hosts {
			h.StartHostd(t)
		}
		for _, n := range c.Nodes {
			n.Start(t)
		}
		c.LogRecovery(t, began)
	})
	t.Run("restart of every machine", func(t *testing.T) { testPowerCut(t, c) })
	t.Run("a stream outlasts an election and the quorum", func(t *testing.T) { testStreamThroughElection(t, c) })
	t.Run("a host without a certificate cannot join", func(t *testing.T) { testStrangeHost(t, c) })
	t.Run("a dead node is replaced", func(t *testing.T) { testReplaceNode(t, c) })
	t.Run("a backup restores onto an empty cluster", func(t *testing.T) { testBackup(t, c) })
}

// marked creates a sandbox that has the mark in its memory and on its disk, and pauses it.
func marked(t *testing.T, c *harness.Cluster, mark string, pause client.PauseRequest) client.Sandbox {
	t.Helper()
	sb := c.Create(t, client.CreateSandboxRequest{})
	sb.Sh(t, "echo "+mark+" | tee /dev/shm/mark > ~/mark")
	_, err := c.Client.Pause(harness.Context(t), sb.ID, pause)
	must(t, err)
	return sb.Sandbox
}

func resumeMarked(t *testing.T, c *harness.Cluster, sb client.Sandbox, mark string) client.Sandbox {
	t.Helper()
	resumed, err := c.Client.Resume(harness.Context(t), sb.ID, client.ResumeRequest{})
	must(t, err)
	wantEqual(t, "the marks", c.Attach(t, sb).Sh(t, "cat /dev/shm/mark ~/mark"), mark+"\n"+mark)
	return resumed
}

// testPowerCut kills every process, VMs included. A pause has promised to survive that.
func testPowerCut(t *testing.T, c *harness.Cluster) {
	load := c.StartLoad(t, "base")
	sb := marked(t, c, "paused", client.PauseRequest{})
	for _, n := range c.Nodes {
		n.Kill(t)
	}
	for _, h := range c.Hosts {
		load.AllowLoss(h)
		h.Kill(t)
	}
	began := time.Now()
	for _, h := range c.Hosts {
		h.Start(t)
	}
	for _, n := range c.Nodes {
		n.Start(t)
	}
	c.LogRecovery(t, began)
	c.AwaitWhole(t)
	resumeMarked(t, c, sb, "paused")
	load.AwaitProgress(t)
	load.Check(t)
}

func testStreamThroughElection(t *testing.T, c *harness.Cluster) {
	sb, ctx := c.Create(t, client.CreateSandboxRequest{}), harness.Context(t)
	leader, survivor := c.Leader(t), c.Follower(t)
	agent := envd.Client{Base: survivor.Endpoint, Header: sb.Agent.Header}
	counter := harness.Script("", `i=0; until [ -e /tmp/stop ]; do echo $((i+=1)); sleep 0.2; done; echo end`)
	stream, err := agent.Start(ctx, counter)
	must(t, err)
	var out strings.Builder
	ended := make(chan error, 1)
	go func() {
		_, err := stream.Wait(&out, &out)
		ended <- err
	}()

	leader.Kill(t)
	c.Leader(t)
	for _, n := range others(c, survivor) {
		n.Kill(t)
	}
	harness.Eventually(t, func() error {
		if err := survivor.Client.Health(ctx); !errors.Is(err, client.ErrUnavailable) {
			return fmt.Errorf("one node of three has the health %w", err)
		}
		return nil
	})
	if err := agent.WriteFile(ctx, "", "/tmp/stop", strings.NewReader("")); err != nil {
		t.Errorf("a new request without a quorum: %v", err)
	}
	must(t, <-ended)
	lines := strings.Fields(out.String())
	for i, line := range lines {
		if last := i == len(lines)-1; last && line != "end" || !last && line != fmt.Sprint(i+1) {
			t.Fatalf("line %d of the stream is %q", i+1, line)
		}
	}
	if len(lines) < 2 {
		t.Errorf("the stream had %q", lines)
	}
	for _, n := range others(c, survivor) {
		n.Start(t)
	}
	c.AwaitWhole(t)
}

func testStrangeHost(t *testing.T, c *harness.Cluster) {
	h := c.NewHost(t)
	h.StartHostd(t)
	harness.Eventually(t, func() error {
		if h.HostdRunning() {
			return errors.New("a hostd without a token still runs")
		}
		return nil
	})
	if !strings.Contains(h.Log(), "no join token") {
		t.Errorf("it printed %q", h.Log())
	}
	hosts, err := c.Client.Hosts(harness.Context(t))
	must(t, err)
	wantEqual(t, "the number of hosts", len(hosts), len(c.Hosts))
}

// testReplaceNode replaces every node that the hosts were told of, the leader by a plain leave.
func testReplaceNode(t *testing.T, c *harness.Cluster) {
	sb := c.Create(t, client.CreateSandboxRequest{})
	sb.Sh(t, "echo kept > /dev/shm/mark")
	dead, leader, old := c.Follower(t), c.Leader(t), slices.Clone(c.Nodes)
	dead.Kill(t)
	for _, n := range append([]*harness.Node{dead, leader}, slices.DeleteFunc(old, func(n *harness.Node) bool { return n == dead || n == leader })...) {
		c.Warren(t, "cluster", "remove", n.ID).OK(t)
		harness.Eventually(t, func() error {
			if n.Running() {
				return fmt.Errorf("%s was removed, and still runs", n.Name)
			}
			return nil
		})
		c.Nodes = others(c, n)
		c.AddNode(t)
		c.AwaitWhole(t)
		c.AwaitHostsKnow(t, c.Nodes[len(c.Nodes)-1])
	}
	for _, h := range c.Hosts {
		h.KillHostd(t)
		h.StartHostd(t)
	}
	wantEqual(t, "the mark", c.Attach(t, sb.Sandbox).Sh(t, "cat /dev/shm/mark"), "kept")
	c.Create(t, client.CreateSandboxRequest{}).Sh(t, "true")
	wantEqual(t, "the lines of the listing", strings.Count(c.Warren(t, "cluster", "nodes").OK(t), "\n"), 3)
}

func testBackup(t *testing.T, c *harness.Cluster) {
	sb := marked(t, c, "saved", client.PauseRequest{})
	file := filepath.Join(t.TempDir(), "warren.backup")
	c.Warren(t, "cluster", "backup", file).OK(t)
	last := resumeMarked(t, c, sb, "saved")
	must(t, c.Client.DeleteSandbox(harness.Context(t), sb.ID))
	c.Warren(t, "cluster", "collect").OK(t)

	// Only the file and the store are left.
	for _, n := range c.Nodes {
		n.Kill(t)
	}
	for _, h := range c.Hosts {
		h.Kill(t)
	}
	began, first := time.Now(), c.NewNode(t)
	c.Warren(t, "cluster", "restore", file, "--data-dir", first.DataDir).OK(t)
	c.Found(t, first)
	c.AddHost(t)
	resumed := resumeMarked(t, c, sb, "saved")
	t.Logf("recovery: the sandbox ran a command %v after the restore began", time.Since(began).Round(10*time.Millisecond))
	if resumed.Epoch <= last.Epoch {
		t.Errorf("epoch %d follows %d", resumed.Epoch, last.Epoch)
	}
	c.Warren(t, "cluster", "verify").OK(t)
}
