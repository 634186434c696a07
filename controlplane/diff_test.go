package controlplane_test

import (
	"context"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func TestADiffFollowsASandboxThatIsPausedMeanwhileAndLeavesItPaused(t *testing.T) {
	c := startCluster(t)
	sb := c.create("")
	c.snapshot(sb.ID, "clean")
	req := client.DiffRequest{Snapshot: "clean", Path: "/a//b/"}
	if diff := must(c.Diff(c.ctx, sb.ID, req)); diff.Changes == nil || len(diff.Changes) > 0 {
		t.Errorf("before any change: %+v", diff)
	}
	c.write(sb, "new")
	c.host.Intercept(string(hostrpc.Diff), func(_ context.Context, serve func()) error {
		_, _ = c.Pause(c.ctx, sb.ID, client.PauseRequest{}) // the second one finds it paused
		serve()
		return nil
	})
	if diff := must(c.Diff(c.ctx, sb.ID, req)); len(diff.Changes) != 1 || diff.Changes[0].Path != "/a/b" || diff.Changes[0].Change != client.FileChanged {
		t.Errorf("after a change: %+v", diff)
	}
	if now := c.get(sb.ID); now.State != client.SandboxPaused || now.Epoch != sb.Epoch {
		t.Errorf("the sandbox is %+v", now)
	}
	wantError(t, errOf(c.Diff(c.ctx, sb.ID, client.DiffRequest{Snapshot: "nosuch"})), client.ErrNotFound, "nosuch")
	wantError(t, errOf(c.Diff(c.ctx, sb.ID, client.DiffRequest{Path: "home"})), client.ErrInvalid, "absolute")
}
