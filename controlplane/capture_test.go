package controlplane_test

import (
	"context"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

func TestAPauseIsDurableOnlyOnceItIsInTheStore(t *testing.T) {
	c := startCluster(t)
	sb := c.create("base")
	c.write(sb, "work")
	c.host.StallUploads(true)
	if c.quickPause(sb.ID).Durable {
		t.Error("it is durable before the upload")
	}
	c.host.StallUploads(false)
	eventually(t, "it is durable", func() bool { return c.get(sb.ID).Durable })
	c.awaitIdleHost(0)
	c.host.Wipe()
	if again := c.resume(sb.ID); again.AccessToken != sb.AccessToken || again.Epoch <= sb.Epoch {
		t.Errorf("it was %+v and is %+v", sb, again)
	}
	c.wantGuest(sb, "work", "work")
}

func TestACaptureThatIsNotDurableStartsOnlyOnItsHost(t *testing.T) {
	c := startCluster(t)
	c.host.StallUploads(true)
	sb := c.create("base")
	c.join(simhost.Config{})
	for _, child := range must(c.Fork(c.ctx, sb.ID, client.ForkRequest{Count: 40})) {
		if child.Error != nil || child.Sandbox.Host != c.host.ID() {
			t.Fatalf("a child is %+v", child)
		}
	}
}

func TestAPausedSandboxWhoseOnlyCopyIsLostFailsForGood(t *testing.T) {
	c := startCluster(t)
	lost := c.create("base")
	c.host.StallUploads(true)
	c.quickPause(lost.ID)
	c.host.Wipe()
	if end := c.awaitState(lost.ID, client.SandboxEnded).End; end.Cause != "platform" || !strings.Contains(end.Reason, "only copy") {
		t.Errorf("it ended with %+v", end)
	}
	wantError(t, errOf(c.Resume(c.ctx, lost.ID, client.ResumeRequest{})), client.ErrNotFound, "only copy")
	c.want(http.StatusNoContent, http.MethodDelete, "/sandboxes/"+lost.ID, "")
	if got := must(c.Verify(c.ctx)); len(got.Problems) != 0 {
		t.Errorf("verify gives %+v", got)
	}
}

func TestAHundredForksComeFromOneCaptureAndOutliveTheirSource(t *testing.T) {
	c := startCluster(t)
	source := c.create("base")
	c.write(source, "work")
	children := must(c.Fork(c.ctx, source.ID, client.ForkRequest{Count: 100}))
	c.wantGuest(source, "work", "work")
	check(t, c.DeleteSandbox(c.ctx, source.ID))
	c.awaitIdleHost(100)
	c.awaitStored(2)
	distinct := map[string]bool{source.ID: true, source.AccessToken: true}
	for _, child := range children {
		distinct[child.Sandbox.ID], distinct[child.Sandbox.AccessToken] = true, true
		c.wantGuest(*child.Sandbox, "work", "work")
	}
	if captures := c.host.Calls(string(hostrpc.Capture)); len(distinct) != 202 || captures != 1 {
		t.Errorf("%d distinct IDs and tokens from %d captures", len(distinct), captures)
	}
}

func TestForksFailOneByOneOnAFullHost(t *testing.T) {
	c := startBare(t)
	c.join(simhost.Config{MaxVMs: 3})
	children := must(c.Fork(c.ctx, c.create("base").ID, client.ForkRequest{Count: 4}))
	refused := slices.DeleteFunc(children, func(r client.ForkResult) bool { return r.Error == nil })
	if len(refused) != 2 || refused[0].Error.Code != http.StatusTooManyRequests || len(c.list()) != 3 {
		t.Errorf("the refusals are %+v", refused)
	}
}

func TestASnapshotAppearsOnlyWhenItIsDurable(t *testing.T) {
	c := startCluster(t)
	sb := c.create("base")
	c.host.StallUploads(true)
	saved := async(func() error {
		return errOf(c.CreateSnapshot(c.ctx, sb.ID, client.CreateSnapshotRequest{Name: "saved"}))
	})
	eventually(t, "the snapshot waits for its upload", func() bool { return c.host.Calls(string(hostrpc.WaitDurable)) > 0 })
	c.quickPause(sb.ID)
	wantError(t, errOf(c.Snapshot(c.ctx, "saved")), client.ErrNotFound, "")
	c.host.StallUploads(false)
	check(t, saved())
	first := must(c.Snapshot(c.ctx, "saved"))
	if !c.store.Has(first.CaptureID) {
		t.Error("the capture is not in the store")
	}

	c.resume(sb.ID)
	c.breakStore()
	wantError(t, errOf(c.CreateSnapshot(c.ctx, sb.ID, client.CreateSnapshotRequest{Name: "saved"})), nil, "the store is down")
	if all := c.snapshots(""); len(all) != 1 || !reflect.DeepEqual(all[0], first) {
		t.Errorf("a failed snapshot left %+v", all)
	}
}

func TestRollbackKeepsTheIdentityAndAncestrySurvivesDeletes(t *testing.T) {
	c := startCluster(t)
	sb := c.create("base")
	var line []client.Snapshot
	for _, name := range []string{"a", "b", "c"} {
		c.write(sb, name)
		line = append(line, c.snapshot(sb.ID, name))
	}
	if back := must(c.Rollback(c.ctx, sb.ID, client.RollbackRequest{Snapshot: "b"})); !back.Deadline.Equal(sb.Deadline) {
		t.Errorf("the deadline moved from %v to %v", sb.Deadline, back.Deadline)
	}
	c.wantGuest(sb, "b", "b")
	c.awaitIdleHost(1)
	fork := must(c.Fork(c.ctx, sb.ID, client.ForkRequest{}))[0].Sandbox
	c.snapshot(fork.ID, "d")
	wantAncestry := func(name, want string) {
		t.Helper()
		got := ""
		for _, s := range must(c.Ancestry(c.ctx, name)) {
			got += s.Name
		}
		if got != want {
			t.Errorf("the ancestry of %s is %q, want %q", name, got, want)
		}
	}
	wantAncestry("c", "cba")
	wantAncestry("d", "dba")
	check(t, c.DeleteSnapshot(c.ctx, "b"))
	c.snapshot(sb.ID, "e")
	wantAncestry("d", "da")
	wantAncestry("e", "ea")

	// A name moves to the newer snapshot, and a paused sandbox can be saved and rolled back.
	c.pause(sb.ID)
	c.snapshot(sb.ID, "a")
	c.wantGuest(c.create("a"), "b", "b")
	must(c.Rollback(c.ctx, sb.ID, client.RollbackRequest{Snapshot: line[0].ID}))
	c.wantGuest(sb, "a", "a")
	c.wantGuest(c.create(c.build(client.TemplateSpec{Name: "web", FromTemplate: "c", Run: []string{"more"}}).ID), "c more", "")
}

func TestDeletingEverythingEmptiesTheStoreUnasked(t *testing.T) {
	c := startCluster(t)
	c.shortenGrace()
	c.build(client.TemplateSpec{Name: "web"})
	sb := c.create("web")
	c.snapshot(sb.ID, "saved")
	c.pause(sb.ID)
	check(t, c.DeleteTemplate(c.ctx, "web"))
	check(t, c.DeleteSnapshot(c.ctx, "saved"))
	check(t, c.DeleteSandbox(c.ctx, sb.ID))
	base := []string{must(c.Template(c.ctx, "base")).CaptureID}
	eventually(t, "only the base template is stored", func() bool { return slices.Equal(c.store.Captures(), base) })
}

func TestCollectionKeepsWhatIsNotRecordedYetAndStopsIfAHostFails(t *testing.T) {
	c := startCluster(t)
	reached, release := c.holdReply(string(hostrpc.Build))
	template := must(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: "web", Run: []string{"v1"}}))
	<-reached
	must(c.Collect(c.ctx))
	release()
	c.await(template)
	c.awaitIdleHost(0)
	sb := c.create("web")
	c.wantGuest(sb, "base v1", "")

	other := c.join(simhost.Config{})
	other.Intercept(string(hostrpc.Pins), func(context.Context, func()) error { return rpc.Errorf(rpc.NotFound, "restarted") })
	check(t, c.DeleteTemplate(c.ctx, "web"))
	check(t, c.DeleteSandbox(c.ctx, sb.ID))
	wantError(t, errOf(c.Collect(c.ctx)), nil, "restarted")
	if stored := c.store.Captures(); len(stored) != 3 {
		t.Errorf("an abandoned pass left %v", stored)
	}
}

func (c *cluster) policy(spec client.SnapshotPolicySpec, warm int) client.SnapshotPolicy {
	spec.Name = "rules"
	p := must(c.CreateSnapshotPolicy(c.ctx, spec))
	c.pool(client.PoolSpec{Warm: warm, SnapshotPolicyID: p.ID})
	return p
}

func TestAPolicyTakesAndPrunesCheckpointsAcrossARestart(t *testing.T) {
	c := startCluster(t)
	policy := c.policy(client.SnapshotPolicySpec{Interval: "1000ms", KeepLast: 2}, 1)
	wantError(t, c.DeleteSnapshotPolicy(c.ctx, policy.ID), client.ErrConflict, "pool")
	unruled := c.create("base")
	sb := *must(c.Fork(c.ctx, c.create("web").ID, client.ForkRequest{}))[0].Sandbox
	named := c.snapshot(sb.ID, "mine")
	seen := map[string]bool{}
	awaitCheckpoints := func(n int) {
		eventually(t, "the policy fires", func() bool {
			kept := slices.DeleteFunc(c.snapshots(sb.ID), func(s client.Snapshot) bool { return s.PolicyID != policy.ID })
			for _, s := range kept {
				seen[s.ID] = true
			}
			if len(kept) > 2 {
				t.Fatalf("%d checkpoints are kept", len(kept))
			}
			return len(seen) >= n
		})
	}
	awaitCheckpoints(1)
	c.restart()
	awaitCheckpoints(3)
	c.pause(sb.ID)
	newest := c.snapshots(sb.ID)[0]
	line := must(c.Ancestry(c.ctx, newest.ID))
	if len(line) != 3 || !slices.ContainsFunc(line, func(s client.Snapshot) bool { return s.ID == named.ID }) || len(c.snapshots(unruled.ID)) != 0 {
		t.Errorf("the ancestry is %+v", line)
	}
	if got := must(c.SnapshotPolicy(c.ctx, "rules")); got != policy {
		t.Errorf("the policy reads back as %+v", got)
	}

	must(c.Rollback(c.ctx, sb.ID, client.RollbackRequest{Snapshot: newest.ID}))
	check(t, c.DeleteSandbox(c.ctx, sb.ID))
	if left := c.snapshots(sb.ID); len(left) != 1 || left[0].ID != named.ID {
		t.Errorf("the deleted sandbox left %+v", left)
	}
}

func TestOldCheckpointsArePrunedAndTheirBytesFreed(t *testing.T) {
	c := startCluster(t)
	policy := c.policy(client.SnapshotPolicySpec{Interval: "1s"}, 0)
	sb := c.create("web")
	eventually(t, "the policy fires", func() bool { return len(c.snapshots(sb.ID)) > 0 })
	c.pause(sb.ID)
	policy.Spec.MaxAge = "1500ms"
	must(c.UpdateSnapshotPolicy(c.ctx, policy.ID, policy.Spec))
	eventually(t, "the checkpoints are pruned", func() bool { return len(c.snapshots(sb.ID)) == 0 })
	c.awaitStored(4)
	c.wantGuest(c.resume(sb.ID), "base v1", "")
}

func TestAnIdleSandboxPausesWakesAndKeepsItsDeadline(t *testing.T) {
	c := startCluster(t)
	c.policy(client.SnapshotPolicySpec{PauseAfterIdle: "1s"}, 1)
	sb, kept := c.create("web"), c.create("web")
	c.write(sb, "work")
	c.awaitState(sb.ID, client.SandboxPaused)
	c.wantGuest(sb, "work", "work")
	if got := c.get(sb.ID); !got.Deadline.Equal(sb.Deadline) {
		t.Errorf("waking moved the deadline from %v to %v", sb.Deadline, got.Deadline)
	}

	// Once its owner has paused it, it stays paused.
	c.awaitState(kept.ID, client.SandboxPaused)
	c.pause(kept.ID)
	if res := c.sendGuest(kept, http.MethodGet, ""); res.status != http.StatusBadGateway {
		t.Errorf("a paused sandbox answers %d", res.status)
	}
	c.awaitState(sb.ID, client.SandboxPaused)
	c.want(http.StatusNoContent, http.MethodPost, "/sandboxes/"+sb.ID+"/timeout", `{"timeout":1}`)
	c.awaitState(sb.ID, client.SandboxEnded)
}

func TestAPauseFreesTheHostAtOnceAndIsAnsweredWhenDurable(t *testing.T) {
	c := startCluster(t)
	sb := c.create("base")
	c.host.StallUploads(true)
	var paused client.Sandbox
	result := async(func() (err error) {
		paused, err = c.Pause(c.ctx, sb.ID, client.PauseRequest{})
		return err
	})
	eventually(t, "the pause waits for its upload", func() bool { return c.host.Calls(string(hostrpc.WaitDurable)) > 0 && len(c.host.Guests()) == 0 })
	c.host.StallUploads(false)
	if check(t, result()); !paused.Durable {
		t.Error("the pause returned before its capture was durable")
	}
}
