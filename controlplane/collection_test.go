package controlplane_test

import (
	"context"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/simhost"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestRegularPassesGoOnPastHostsThatDoNotAnswerAndKeepWhatABackupHas(t *testing.T) {
	testsize.OnlyFull(t, "it waits for several regular passes")
	c := startCluster(t)
	c.shortenGrace()
	backedUp := c.stored("in a backup")
	c.backup()
	deleted := c.stored("deleted")
	c.create("base")
	must(c.CordonHost(c.ctx, c.host.ID()))
	other := c.join(simhost.Config{})
	c.create("base")
	eventually(t, "the host holds no capture", func() bool { _, held := c.host.Holdings(); return held == 0 })
	wantStored := func(n int) {
		t.Helper()
		eventually(t, "the store has what is needed", func() bool { return len(c.store.Captures()) == n && c.store.Leftovers() == 0 })
	}
	wantStored(3)

	silent := func(context.Context, func()) error { return rpc.Errorf(rpc.Unavailable, "its storage server is down") }
	other.Intercept(string(hostrpc.BeginCollection), silent)
	must(c.Collect(c.ctx))
	check(t, c.DeleteSandbox(c.ctx, deleted.ID))
	check(t, c.DeleteSandbox(c.ctx, backedUp.ID))
	wantError(t, errOf(c.Collect(c.ctx)), nil, other.ID())
	wantStored(3)
	// Each host has now answered one pass, though never the same.
	c.host.Intercept(string(hostrpc.BeginCollection), silent)
	other.Intercept(string(hostrpc.BeginCollection), nil)
	must(c.Collect(c.ctx))
	wantStored(2)

	c.host.Intercept(string(hostrpc.BeginCollection), nil)
	audits := func() int { return c.host.Calls(string(hostrpc.Audit)) + other.Calls(string(hostrpc.Audit)) }
	before := audits()
	check(t, c.DeleteBackup(c.ctx, must(c.Backups(c.ctx))[0].ID))
	sb := c.create("base")
	must(c.Pause(c.ctx, sb.ID, client.PauseRequest{WaitDurable: true}))
	check(t, c.DeleteSandbox(c.ctx, sb.ID))
	if wantStored(1); audits() != before {
		t.Error("a regular pass made an audit")
	}
}
