package e2e

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
)

// hostTrial is a cluster of two hosts. The faults hit the victim.
type hostTrial struct {
	*harness.Cluster
	victim, spare *harness.Host
	// restoring is the cluster as seen by a team whose sandboxes of `base` are restored.
	restoring harness.Instance
}

func TestClusterSurvivesItsHosts(t *testing.T) {
	// The lease has its default. No host counts as lost for good unless it is removed.
	c := startCluster(t, harness.ClusterOptions{ServerArgs: []string{"--host-lost-after", "1h"}})
	h := &hostTrial{Cluster: c, victim: c.Hosts[0], spare: c.Hosts[1], restoring: c.Instance}
	ctx := harness.Context(t)
	_, err := c.Client.CreateTeam(ctx, client.TeamSpec{Name: "restoring"})
	must(t, err)
	key, err := c.Client.CreateKey(ctx, client.CreateKeyRequest{Team: "restoring", Role: client.RoleOperator})
	must(t, err)
	h.restoring.Client, err = client.New(client.Config{Endpoint: c.Endpoint, APIKey: key.Secret})
	must(t, err)
	policy, err := h.restoring.Client.CreateSnapshotPolicy(ctx, client.SnapshotPolicySpec{Name: "restore", OnHostLoss: "restore"})
	must(t, err)
	base, err := c.Client.Template(ctx, "base")
	must(t, err)
	h.restoring.Pool(t, client.PoolSpec{Name: "base", TemplateID: base.ID, SnapshotPolicyID: policy.ID})

	underLoad(t, c, "kill of hostd", h.killHostd)
	underLoad(t, c, "partition of a host and its return", h.partition)
	underLoad(t, c, "drain", h.drain)
	t.Run("a hostd that stays dead", h.deadHostd)
	t.Run("loss of the quorum", h.loseQuorum)
	underLoad(t, c, "kill of a host", h.killHost)
}

// witness is a sandbox with a process, and with random data in memory and on disk that was never synced.
type witness struct {
	*harness.Sandbox
	api *client.Client
	// saved is the testimony at its last snapshot, if it has one.
	saved, last string
}

// testify prints what a witness holds, and the ID and start time of its process.
const testify = `md5sum /dev/shm/data ~/data && read pid < ~/pid && read -r stat < /proc/$pid/stat && set -- $stat && echo $1 ${22}`

func (w *witness) change(t *testing.T) {
	t.Helper()
	w.last = w.Sh(t, `head -c 256K /dev/urandom | tee /dev/shm/data > ~/data; sleep 9999 > /dev/null 2>&1 & echo $! > ~/pid; `+testify)
}

func (w *witness) testimony(t *testing.T) string {
	t.Helper()
	return w.Sh(t, testify)
}

func (w *witness) record(t *testing.T) (sb client.Sandbox) {
	t.Helper()
	harness.Eventually(t, func() (err error) {
		sb, err = w.api.Sandbox(harness.Context(t), w.ID)
		return err
	})
	return sb
}

// awaitAnswer returns the time from since until the sandbox has run a command.
func (w *witness) awaitAnswer(t *testing.T, since time.Time) time.Duration {
	t.Helper()
	harness.Eventually(t, func() error {
		_, err := w.Agent.Run(harness.Context(t), harness.Script("", ":"), nil, nil)
		return err
	})
	return time.Since(since).Round(10 * time.Millisecond)
}

// wantUntouched checks that the sandbox still has the VM that it started with.
func (w *witness) wantUntouched(t *testing.T) {
	t.Helper()
	wantEqual(t, "the testimony", w.testimony(t), w.last)
	if now := w.record(t); now.Epoch != w.Epoch || now.Restored != nil {
		t.Errorf("%+v has become %+v", w.Sandbox.Sandbox, now)
	}
}

// witnesses puts a sandbox with a lease and one without on the victim. What the load
// starts meanwhile goes there too.
func (h *hostTrial) witnesses(t *testing.T) (leased, plain *witness) {
	t.Helper()
	h.Warren(t, "host", "cordon", h.spare.ID).OK(t)
	leased = &witness{Sandbox: h.restoring.Create(t, client.CreateSandboxRequest{}), api: h.restoring.Client}
	plain = &witness{Sandbox: h.Create(t, client.CreateSandboxRequest{}), api: h.Client}
	leased.change(t)
	_, err := leased.api.CreateSnapshot(harness.Context(t), leased.ID, client.CreateSnapshotRequest{})
	must(t, err)
	leased.saved = leased.last
	leased.change(t)
	plain.change(t)
	h.Warren(t, "host", "uncordon", h.spare.ID).OK(t)
	return leased, plain
}

// frozen lists the victim's VMMs that are stopped.
func (h *hostTrial) frozen() (pids []int) {
	for _, p := range h.victim.Processes() {
		if status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID)); strings.Contains(string(status), "State:\tT") {
			pids = append(pids, p.PID)
		}
	}
	return pids
}

func (h *hostTrial) awaitFrozen(t *testing.T, n int) {
	t.Helper()
	harness.Eventually(t, func() error {
		if got := h.frozen(); len(got) != n {
			return fmt.Errorf("the processes %v are frozen, want %d", got, n)
		}
		return nil
	})
}

// awaitRestore returns the victim's VMMs that were frozen when the sandbox was first seen as restored.
func (h *hostTrial) awaitRestore(t *testing.T, w *witness, fault time.Time) (frozen []int) {
	t.Helper()
	harness.Eventually(t, func() error {
		if w.record(t).Restored == nil {
			return errors.New("the sandbox is not restored")
		}
		return nil
	})
	frozen = h.frozen()
	t.Logf("recovery: the restored sandbox ran a command %v after the fault", w.awaitAnswer(t, fault))
	wantEqual(t, "the testimony after the restore", w.testimony(t), w.saved)
	if now := w.record(t); now.Host != h.spare.ID || now.Restored.Count != 1 || !strings.Contains(now.Restored.Reason, h.victim.ID) {
		t.Errorf("got %+v with %+v", now, now.Restored)
	}
	return frozen
}

// awaitReturn checks that the victim stops its one frozen VMM, and still has the other sandbox.
func (h *hostTrial) awaitReturn(t *testing.T, frozen []int, plain *witness) {
	t.Helper()
	t.Logf("recovery: a sandbox that stayed ran a command %v after the host's return", plain.awaitAnswer(t, time.Now()))
	plain.wantUntouched(t)
	if len(frozen) != 1 {
		t.Fatalf("the processes %v were frozen at the restore, want one", frozen)
	}
	harness.Eventually(t, func() error {
		if slices.ContainsFunc(h.victim.Processes(), func(p harness.Process) bool { return p.PID == frozen[0] }) {
			return errors.New("the host keeps a VM that is no longer its own")
		}
		return nil
	})
}

func (h *hostTrial) killHostd(t *testing.T, _ *harness.Load) {
	leased, plain := h.witnesses(t)
	h.victim.KillHostd(t)
	began := time.Now()
	h.victim.StartHostd(t)
	t.Logf("recovery: an adopted sandbox ran a command %v after hostd was started", plain.awaitAnswer(t, began))
	h.LogRecovery(t, began)
	plain.wantUntouched(t)
	leased.wantUntouched(t)
	leased.Delete(t)
}

func (h *hostTrial) partition(t *testing.T, _ *harness.Load) {
	leased, plain := h.witnesses(t)
	h.victim.Partition(t)
	began := time.Now()
	frozen := h.awaitRestore(t, leased, began)
	h.victim.Heal(t)
	h.awaitReturn(t, frozen, plain)
	wantEqual(t, "the testimony after the host's return", leased.testimony(t), leased.saved)
	leased.Delete(t)
}

// deadHostd leaves the freezing to the storage server.
func (h *hostTrial) deadHostd(t *testing.T) {
	leased, plain := h.witnesses(t)
	h.victim.KillHostd(t)
	frozen := h.awaitRestore(t, leased, time.Now())
	h.victim.StartHostd(t)
	h.awaitReturn(t, frozen, plain)
}

// loseQuorum also restarts hostd under a frozen VM, which must stay so and must not be given up.
func (h *hostTrial) loseQuorum(t *testing.T) {
	leased, plain := h.witnesses(t)
	survivor := h.Follower(t)
	for _, n := range others(h.Cluster, survivor) {
		n.Kill(t)
	}
	h.awaitFrozen(t, 1)
	h.victim.KillHostd(t)
	h.victim.StartHostd(t)
	plain.Agent.Base = survivor.Endpoint
	plain.awaitAnswer(t, time.Now())
	wantEqual(t, "the testimony without a quorum", plain.testimony(t), plain.last)
	wantEqual(t, "the number of frozen VMs", len(h.frozen()), 1)

	began := time.Now()
	for _, n := range others(h.Cluster, survivor) {
		n.Start(t)
	}
	t.Logf("recovery: the frozen sandbox ran a command %v after the nodes were started", leased.awaitAnswer(t, began))
	h.AwaitWhole(t)
	leased.wantUntouched(t)
	plain.wantUntouched(t)
}

func (h *hostTrial) drain(t *testing.T, load *harness.Load) {
	leased, plain := h.witnesses(t)
	// Commands that follow each other without a gap must all succeed, and none may run twice.
	stop, counted := make(chan struct{}), make(chan error, 1)
	var longest time.Duration
	go func() {
		for n := 1; ; n++ {
			var out strings.Builder
			began := time.Now()
			_, err := plain.Agent.Run(t.Context(), harness.Script("", "echo >> /dev/shm/count; exec wc -l < /dev/shm/count"), &out, &out)
			if longest = max(longest, time.Since(began)); err != nil || strings.TrimSpace(out.String()) != fmt.Sprint(n) {
				counted <- cmp.Or(err, fmt.Errorf("command %d printed %q", n, &out))
				return
			}
			select {
			case <-stop:
				counted <- nil
				return
			default:
			}
		}
	}()
	began := time.Now()
	result := h.Warren(t, "host", "drain", h.victim.ID)
	took := time.Since(began).Round(10 * time.Millisecond)
	close(stop)
	must(t, <-counted)
	wantEqual(t, "the result", result.OK(t), h.victim.ID+" is drained")
	t.Logf("the drain took %v, and the slowest command %v. It began with: %s", took, longest.Round(10*time.Millisecond), strings.Split(result.Stderr, "\n")[0])

	// Nothing may depend on the host any more.
	h.victim.Kill(t)
	for _, w := range []*witness{leased, plain} {
		wantEqual(t, "the testimony after the move", w.testimony(t), w.last)
		if now := w.record(t); now.Host != h.spare.ID || now.AccessToken != w.AccessToken || now.Restored != nil {
			t.Errorf("%+v has become %+v", w.Sandbox.Sandbox, now)
		}
	}
	load.AwaitProgress(t)
	h.victim.Start(t)
	h.Warren(t, "host", "uncordon", h.victim.ID).OK(t)
	leased.Delete(t)
}

func (h *hostTrial) killHost(t *testing.T, load *harness.Load) {
	leased, plain := h.witnesses(t)
	load.AllowLoss(h.victim)
	h.victim.Kill(t)
	began := time.Now()
	h.LogRecovery(t, began)
	h.awaitRestore(t, leased, began)
	leased.Delete(t)

	h.Warren(t, "host", "remove", h.victim.ID).OK(t)
	if end := plain.record(t).End; end == nil || end.Cause != "platform" || !strings.Contains(end.Reason, "was removed") {
		t.Errorf("the sandbox without a lease has the end %+v", end)
	}
	h.Warren(t, "cluster", "collect").OK(t)
	h.Warren(t, "cluster", "verify").OK(t)

	h.victim.Start(t)
	harness.Eventually(t, func() error {
		if h.victim.HostdRunning() || !strings.Contains(h.victim.Log(), "this host was removed") {
			return errors.New("the removed host's hostd has not given up")
		}
		return nil
	})
}
