package e2e

import (
	"fmt"
	"slices"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestForksDifferAndOutliveTheirAncestors(t *testing.T) {
	d := harness.Shared(t)
	root := newKeeper(t, d, client.CreateSandboxRequest{})
	root.change(t)
	children := root.fork(t, testsize.Pick(2, 16))

	draws := randomDraws{}
	tokens := map[string]bool{root.AccessToken: true}
	for i, child := range children {
		draws.add(t, child.Sandbox)
		wantEqual(t, "the ID", child.Sh(t, "echo $E2B_SANDBOX_ID"), child.ID)
		if tokens[child.AccessToken] {
			t.Errorf("%s has a token that another has", child.ID)
		}
		tokens[child.AccessToken] = true
		child.changes += 100 * (i + 1) // so that each makes a change of its own
		child.change(t)
	}
	draws.add(t, root.Sandbox)
	root.check(t)

	grandchild := children[0].fork(t, 1)[0]
	root.Delete(t)
	children[0].Delete(t)
	collect(t, d)
	for _, k := range append(children[1:], grandchild) {
		k.check(t)
	}
	grandchild.pause(t, client.PauseRequest{WaitDurable: true})
	collect(t, d)
	verifyStore(t, d)
	grandchild.resume(t)
	grandchild.check(t)
}

func TestAHundredForksFromOneCapture(t *testing.T) {
	testsize.OnlyFull(t, "it starts 100 VMs")
	root := newKeeper(t, harness.Shared(t), client.CreateSandboxRequest{})
	root.change(t)
	for _, child := range root.fork(t, 100) {
		child.expect(t, "/digest")
	}
}

func TestSnapshotsActAsTemplatesAndRollbackKeepsTheID(t *testing.T) {
	d := harness.Shared(t)
	k := newKeeper(t, d, client.CreateSandboxRequest{})
	k.change(t)
	first, atFirst := k.snapshot(t, client.CreateSnapshotRequest{Name: "first"}), k.clone()
	k.change(t)
	second, atSecond := k.snapshot(t, client.CreateSnapshotRequest{}), k.clone()
	k.change(t)

	// The token and the connections from before the rollback lead to the new VM.
	d.Warren(t, "rollback", k.ID, "first").OK(t)
	k.kept = atFirst
	k.check(t)
	wantEqual(t, "the ID", k.Sh(t, "echo $E2B_SANDBOX_ID"), k.ID)
	k.changes += 100
	k.change(t)
	third := k.snapshot(t, client.CreateSnapshotRequest{})

	for want, leaf := range map[string]client.Snapshot{fmt.Sprint(second.ID, first.ID): second, fmt.Sprint(third.ID, first.ID): third} {
		ancestry, err := d.Client.Ancestry(harness.Context(t), leaf.ID)
		must(t, err)
		if len(ancestry) != 2 || ancestry[0].ID+ancestry[1].ID != want {
			t.Errorf("the ancestry of %s is %+v", leaf.ID, ancestry)
		}
	}

	k.Delete(t)
	must(t, d.Client.DeleteSnapshot(harness.Context(t), first.ID))
	collect(t, d)
	k.twin(d.Create(t, client.CreateSandboxRequest{Template: second.ID}), atSecond).check(t)
	if ids := listed(t, d); slices.Contains(ids, k.ID) {
		t.Errorf("the deleted sandbox is among %v", ids)
	}
}
