package controlplane_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func TestAQuotaOfDiskIsExactOverAllThatTakesIt(t *testing.T) {
	const disk = hostrpc.BaseDiskMiB
	c := startCluster(t)
	source := c.create("base")
	wantError(t, errOf(c.UpdateTeam(c.ctx, "default", client.TeamSpec{Quota: client.Resources{DiskMB: -1}})), client.ErrInvalid, "quota.disk_mb")
	c.setQuota(client.Resources{DiskMB: 6*disk - 1})
	var calls []func() error
	for i := range 4 {
		calls = append(calls,
			func() error { return errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "base"})) },
			func() error { return errOf(c.Fork(c.ctx, source.ID, client.ForkRequest{})) },
			func() error { return errOf(c.CreateSnapshot(c.ctx, source.ID, client.CreateSnapshotRequest{})) },
			func() error { return errOf(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: fmt.Sprint("t", i)})) },
			func() error {
				return errOf(c.CreateVolume(c.ctx, client.VolumeSpec{Name: fmt.Sprint("v", i), SizeMB: disk}))
			})
	}
	if n := together(t, client.ErrBusy, calls...); n != 4 {
		t.Errorf("%d calls succeeded, want 4", n)
	}
	c.restart()
	if used := must(c.Team(c.ctx, "default")).Usage.DiskMB; used != 5*disk {
		t.Errorf("the team has %d MiB", used)
	}
	wantError(t, calls[0](), client.ErrBusy, "MiB of disk")
	c.resume(c.pause(source.ID).ID)
	check(t, c.DeleteSandbox(c.ctx, source.ID))
	c.create("base")
}

func TestABuildWhoseDiskGrowsPastTheQuotaFailsAtItsFirstTry(t *testing.T) {
	c := startCluster(t)
	c.create("base")
	c.setQuota(client.Resources{DiskMB: 2 * hostrpc.BaseDiskMiB})
	status := c.e2bRun(t, c.e2bReserve(`{"name":"roomy","minFreeDiskMb":1024}`), "")
	if text := fmt.Sprintf("%+v", status); !strings.Contains(text, "MiB of disk") || strings.Contains(text, "starting over") {
		t.Errorf("the status is %s", text)
	}
}
