package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
)

// ruledKeeper returns a keeper under a policy, and a function that replaces the policy.
func ruledKeeper(t *testing.T, d *harness.Dev, spec client.SnapshotPolicySpec) (*keeper, func(client.SnapshotPolicySpec)) {
	t.Helper()
	spec.Name = "ruled"
	policy, err := d.Client.CreateSnapshotPolicy(harness.Context(t), spec)
	must(t, err)
	t.Cleanup(func() { must(t, d.Client.DeleteSnapshotPolicy(harness.Context(t), policy.ID)) })
	d.Pool(t, client.PoolSpec{Name: "ruled", TemplateID: keeperTemplate(t, d).ID, SnapshotPolicyID: policy.ID})
	return newKeeper(t, d, client.CreateSandboxRequest{}), func(spec client.SnapshotPolicySpec) {
		spec.Name = policy.Spec.Name
		_, err := d.Client.UpdateSnapshotPolicy(harness.Context(t), policy.ID, spec)
		must(t, err)
	}
}

// checkpoints returns a sandbox's snapshots, oldest first.
func (k *keeper) checkpoints(t *testing.T) []client.Snapshot {
	t.Helper()
	page, err := k.dev.Client.Snapshots(harness.Context(t), client.SnapshotFilter{SandboxID: k.ID})
	must(t, err)
	slices.SortFunc(page.Items, func(a, b client.Snapshot) int { return a.CreatedAt.Compare(b.CreatedAt) })
	return page.Items
}

// storeFiles returns the size of each file of a directory store.
func storeFiles(t *testing.T, dir string) map[string]int64 {
	t.Helper()
	files := map[string]int64{}
	must(t, filepath.WalkDir(dir, func(path string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() {
			var info fs.FileInfo
			if info, err = e.Info(); err == nil {
				files[strings.TrimPrefix(path, dir+"/")] = info.Size()
			}
		}
		if errors.Is(err, fs.ErrNotExist) { // a collection is at work
			return nil
		}
		return err
	}))
	return files
}

func TestPolicyTakesAndPrunesCheckpointsAcrossARestart(t *testing.T) {
	d := harness.Shared(t)
	interval := harness.Scale(time.Second)
	k, replace := ruledKeeper(t, d, client.SnapshotPolicySpec{Interval: interval.String(), KeepLast: 2})
	k.change(t)

	var seen []client.Snapshot
	awaitMore := func(n int) {
		want := len(seen) + n
		harness.Eventually(t, func() error {
			now := k.checkpoints(t)
			if len(now) > 2 {
				t.Fatalf("%d checkpoints are kept", len(now))
			}
			for _, s := range now {
				if !slices.ContainsFunc(seen, func(old client.Snapshot) bool { return old.ID == s.ID }) {
					seen = append(seen, s)
				}
			}
			if len(seen) < want {
				return fmt.Errorf("%d checkpoints so far", len(seen))
			}
			return nil
		})
	}
	awaitMore(3)
	d.Kill(t, harness.Server)
	awaitMore(3)
	var gaps []time.Duration
	for i := 1; i < len(seen); i++ {
		gaps = append(gaps, seen[i].CreatedAt.Sub(seen[i-1].CreatedAt))
	}
	t.Logf("with an interval of %s and a restart after the third, the gaps were %v", interval, gaps)
	if slices.Min(gaps) < interval*9/10 {
		t.Error("a checkpoint came early")
	}

	// A child reads on when the checkpoint that it came from is pruned.
	replace(client.SnapshotPolicySpec{KeepLast: 2})
	last := k.checkpoints(t)[1]
	child := k.twin(d.Create(t, client.CreateSandboxRequest{Template: last.ID}), k.kept)
	replace(client.SnapshotPolicySpec{MaxAge: "1s"})
	harness.Eventually(t, func() error {
		if left := k.checkpoints(t); len(left) > 0 {
			return fmt.Errorf("%d checkpoints are left", len(left))
		}
		return nil
	})
	collect(t, d)
	child.check(t)
	k.check(t)
}

func TestPruningFreesBytes(t *testing.T) {
	d := harness.Shared(t)
	stored := func() (total int64) {
		collect(t, d)
		for _, size := range storeFiles(t, filepath.Join(d.DataDir, "store")) {
			total += size
		}
		return total
	}
	const mib = 8
	k, replace := ruledKeeper(t, d, client.SnapshotPolicySpec{KeepLast: 1})
	start := k.snapshot(t, client.CreateSnapshotRequest{})
	k.Sh(t, fmt.Sprintf("head -c %dM /dev/urandom > /dev/shm/noise", mib))
	replace(client.SnapshotPolicySpec{Interval: "1s", KeepLast: 1})
	harness.Eventually(t, func() error {
		if len(k.checkpoints(t)) < 2 {
			return errors.New("no checkpoint yet")
		}
		return nil
	})
	replace(client.SnapshotPolicySpec{KeepLast: 1})
	k.pause(t, client.PauseRequest{WaitDurable: true})
	k.resume(t)
	// From here on the checkpoint alone holds the noise.
	_, err := d.Client.Rollback(harness.Context(t), k.ID, client.RollbackRequest{Snapshot: start.ID})
	must(t, err)
	before := stored()
	replace(client.SnapshotPolicySpec{MaxAge: "1s"})
	harness.Eventually(t, func() error {
		if freed := before - stored(); freed < mib<<20 {
			return fmt.Errorf("%d bytes were freed", freed)
		}
		return nil
	})
	k.check(t)
}

func TestPolicyPausesAnIdleSandboxDurablyAndTrafficWakesIt(t *testing.T) {
	k, replace := ruledKeeper(t, harness.Shared(t), client.SnapshotPolicySpec{PauseAfterIdle: "1s", WaitDurable: true})
	k.change(t)
	// An open request is not idleness, however quiet it is.
	wantEqual(t, "the output", k.Sh(t, "sleep 2.5; echo awake"), "awake")
	k.awaitState(t, client.SandboxPaused)

	replace(client.SnapshotPolicySpec{WaitDurable: true})
	k.change(t)
	k.pause(t, client.PauseRequest{})
	wantEqual(t, "durable", k.record(t).Durable, true)
}
