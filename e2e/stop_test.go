package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
)

func newWitness(t *testing.T, d *harness.Instance) *witness {
	t.Helper()
	w := &witness{Sandbox: d.Create(t, client.CreateSandboxRequest{}), api: d.Client}
	w.change(t)
	return w
}

// awaitResume waits for a new VM without sending the sandbox a request, and then checks its state.
func (w *witness) awaitResume(t *testing.T) {
	t.Helper()
	harness.Eventually(t, func() error {
		now := w.record(t)
		if now.End != nil {
			t.Fatalf("the sandbox has ended: %+v", now.End)
		}
		if now.Dozing || now.Epoch == w.Epoch {
			return fmt.Errorf("the sandbox has not resumed: %+v", now)
		}
		w.Sandbox.Sandbox = now
		return nil
	})
	wantEqual(t, "the testimony", w.testimony(t), w.last)
}

func TestSandboxesResumeAfterAPauseAndARestartOfTheVolumeServer(t *testing.T) {
	d := harness.Shared(t)
	witnesses := []*witness{newWitness(t, &d.Instance), newWitness(t, &d.Instance)}

	pause := exec.CommandContext(harness.Context(t), harness.Bin(t, "warren-hostd"), "pause")
	// Settings that were mistyped since hostd started must not cost the sandboxes.
	pause.Env = append(os.Environ(), "WARREN_DATA_DIR="+filepath.Join(d.DataDir, "host"), "WARREN_SPARE_SLOTS=many", "WARREN_DNS=nowhere")
	harness.Exec(t, pause).OK(t)
	for _, w := range witnesses {
		wantEqual(t, "dozing after the pause", w.record(t).Dozing, true)
	}
	pid := d.PID(t, harness.Volumes)
	must(t, syscall.Kill(pid, syscall.SIGTERM))
	d.AwaitRestart(t, harness.Volumes, pid)
	for _, w := range witnesses {
		w.awaitResume(t)
	}
}

func TestAHostThatStopsLosesNoSandbox(t *testing.T) {
	c := startCluster(t, harness.ClusterOptions{Nodes: 1, Hosts: 1, ServerArgs: []string{"--host-lost-after", "1h"}})
	node, host := c.Nodes[0], c.Hosts[0]
	w := newWitness(t, &c.Instance)
	shutDown := func(t *testing.T) {
		host.Pause(t).OK(t)
		host.StopVolumes(t)
		host.StopHostd(t)
	}

	t.Run("hostd has stopped first", func(t *testing.T) {
		host.StopHostd(t)
		shutDown(t)
		host.Pause(t).OK(t) // systemd also runs it after the storage server has died
		host.Start(t)
		w.awaitResume(t)
	})
	t.Run("the control plane is down", func(t *testing.T) {
		w.change(t)
		node.Kill(t)
		shutDown(t)
		host.Start(t)
		node.Start(t)
		w.awaitResume(t)
	})
	t.Run("it is cut off from the control plane and the store, and hostd has stopped", func(t *testing.T) {
		w.change(t)
		host.Partition(t)
		host.StopHostd(t)
		shutDown(t)
		host.Heal(t)
		host.Start(t)
		w.awaitResume(t)
	})
	t.Run("it never returns", func(t *testing.T) {
		w.change(t)
		other := c.AddHost(t)
		shutDown(t)
		w.awaitResume(t)
		wantEqual(t, "the host", w.Host, other.ID)
	})
}

// Such a sandbox may run elsewhere by now, and a capture would let it run here too.
func TestAPauseLeavesASandboxFrozenWhoseLeaseHasLapsed(t *testing.T) {
	c := startCluster(t, harness.ClusterOptions{Nodes: 1, Hosts: 1, ServerArgs: []string{"--host-lost-after", "1h"}})
	node, host, ctx := c.Nodes[0], c.Hosts[0], harness.Context(t)
	policy, err := c.Client.CreateSnapshotPolicy(ctx, client.SnapshotPolicySpec{Name: "restore", OnHostLoss: "restore"})
	must(t, err)
	base, err := c.Client.Template(ctx, "base")
	must(t, err)
	c.Pool(t, client.PoolSpec{Name: "base", TemplateID: base.ID, SnapshotPolicyID: policy.ID})
	leased := c.Create(t, client.CreateSandboxRequest{})

	node.Kill(t)
	harness.Eventually(t, func() error {
		if !strings.Contains(host.Log(), "froze") {
			return fmt.Errorf("%s has frozen nothing", host.Name)
		}
		return nil
	})
	if got := host.Pause(t); got.Code != 1 || !strings.Contains(got.Stderr, leased.ID+" was not paused: the sandbox is frozen") {
		t.Errorf("got %+v, want an error for %s", got, leased.ID)
	}
	node.Start(t)
	(&witness{Sandbox: leased}).awaitAnswer(t, time.Now())
	now, err := c.Client.Sandbox(harness.Context(t), leased.ID)
	must(t, err)
	wantEqual(t, "the epoch", now.Epoch, leased.Epoch)
}
