package controlplane_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/simhost"
	"github.com/warren-vm/warren/testkit/testsize"
)

func (c *cluster) volume(name string) client.Volume {
	return must(c.CreateVolume(c.ctx, client.VolumeSpec{Name: name}))
}

func (c *cluster) content(status int, v client.Volume, header ...string) response {
	c.t.Helper()
	return c.want(status, "PUT", "/volumecontent/"+v.ID+"/file?path=%2Fa+%25", "bytes", append(header, "Authorization", "Bearer "+v.Token)...)
}

// wantTrees collects, and then counts the volumes in the store.
func (c *cluster) wantTrees(want int) {
	c.t.Helper()
	must(c.Collect(c.ctx))
	if volumes := c.store.Volumes(); len(volumes) != want {
		c.t.Errorf("the store has the volumes %v, want %d", volumes, want)
	}
}

func (c *cluster) awaitHome(v client.Volume, h *simhost.Host) {
	c.t.Helper()
	eventually(c.t, "the host serves the volume", func() bool {
		return must(c.Volume(c.ctx, v.ID)).Host == h.ID() && c.store.Volumes()[v.ID].Home == h.ID()
	})
	var echo simhost.Echo
	if c.content(200, v).into(&echo); echo.Host != h.ID() {
		c.t.Errorf("host %s serves the volume", echo.Host)
	}
}

func TestAVolumeIsCreatedChangedAndDeleted(t *testing.T) {
	c := startCluster(t)
	if got := strings.TrimSpace(c.want(200, "GET", "/volumes", "").body); got != "[]" {
		t.Errorf("got %s", got)
	}
	var made struct{ VolumeID, Name, Token string }
	c.want(201, "POST", "/volumes", `{"name":"Data_1"}`).into(&made)
	c.want(409, "POST", "/volumes", `{"name":"Data_1"}`)
	c.want(400, "POST", "/volumes", `{"name":"../x"}`)
	if listed := c.want(200, "GET", "/volumes", "").body; !strings.Contains(listed, made.VolumeID) || strings.Contains(listed, made.Token) {
		t.Errorf("got %s", listed)
	}
	other := c.volume("other")
	wantError(t, errOf(c.UpdateVolume(c.ctx, "Data_1", other.Spec)), client.ErrConflict, "exists already")
	v := must(c.UpdateVolume(c.ctx, "Data_1", client.VolumeSpec{Name: "data", SizeMB: 3}))
	if limit := c.store.Volumes()[made.VolumeID].MaxBytes; limit != 3<<20 || v.Token != made.Token || v.Host != c.host.ID() {
		t.Errorf("got %+v, and a limit of %d", v, limit)
	}

	var echo simhost.Echo
	c.content(200, v, hostrpc.HeaderSandbox, "x").into(&echo)
	if want := (simhost.Echo{Host: v.Host, Method: "PUT", URI: hostrpc.VolumeContentPath + v.ID + "/file?path=%2Fa+%25", Body: "bytes"}); echo != want {
		t.Errorf("got %+v, want %+v", echo, want)
	}
	c.content(401, client.Volume{ID: v.ID, Token: other.Token})
	c.content(401, client.Volume{ID: "missing"})
	c.host.Intercept(hostrpc.VolumeContentPath+v.ID+"/file", func(context.Context, func()) error { return rpc.Errorf(rpc.NotFound, "no such path") })
	var refusal struct{ Code, Message string }
	if c.content(404, v).into(&refusal); refusal.Code != "404" || refusal.Message != "no such path" {
		t.Errorf("got %+v", refusal)
	}

	c.want(204, "DELETE", "/volumes/"+v.ID, "")
	c.want(404, "DELETE", "/volumes/"+v.ID, "")
	c.content(401, v)
	check(t, c.DeleteVolume(c.ctx, "other"))
	c.wantTrees(0)
}

func TestAVolumeCannotGrowPastItsTeamsQuota(t *testing.T) {
	c := startCluster(t)
	v := must(c.CreateVolume(c.ctx, client.VolumeSpec{Name: "data", SizeMB: 1}))
	c.setQuota(client.Resources{DiskMB: 2})
	wantError(t, errOf(c.UpdateVolume(c.ctx, v.ID, client.VolumeSpec{Name: "data", SizeMB: 3})), client.ErrForbidden, "MiB of disk")
	if limit := c.store.Volumes()[v.ID].MaxBytes; limit != 1<<20 {
		t.Errorf("the home has a limit of %d bytes", limit)
	}
}

func TestMountsBelongToASandboxAndItsForks(t *testing.T) {
	c := startCluster(t)
	v := c.volume("data")
	c.pool(client.PoolSpec{Name: "p", TemplateID: "base", Warm: 1})
	c.awaitWarm(1)
	for mounts, text := range map[string]string{
		`{"name":"missing","path":"/v"}`:                            "was not found",
		`{"name":"data","path":"v"}`:                                "absolute",
		`{"name":"data","path":"/proc/v"}`:                          "/proc",
		`{"name":"data","path":"/v","readOnly":true}`:               "readOnly",
		`{"name":"data","path":"/v/w"},{"name":"data","path":"/v"}`: "overlap",
	} {
		if body := c.want(400, "POST", "/sandboxes", `{"volumeMounts":[`+mounts+`]}`).body; !strings.Contains(body, text) {
			t.Errorf("%s: got %s", mounts, body)
		}
	}
	must(c.CreateTeam(c.ctx, client.TeamSpec{Name: "other"}))
	stranger := c.as(c.newKey("other", admin))
	request := client.CreateSandboxRequest{Mounts: []client.Mount{{Volume: v.ID, Path: "/mnt/a b"}}}
	wantError(t, errOf(stranger.CreateSandbox(c.ctx, request)), client.ErrInvalid, "was not found")
	must(stranger.CreateVolume(c.ctx, v.Spec))
	wantError(t, c.DeleteTeam(c.ctx, "other"), client.ErrConflict, "volumes")

	sb := must(c.CreateSandbox(c.ctx, request))
	wantMounts := func(what string, sb client.Sandbox, want ...hostrpc.Mount) {
		if got := c.guest(sb).Mounts; !slices.Equal(got, want) {
			t.Errorf("%s has the mounts %v, want %v", what, got, want)
		}
	}
	mount := hostrpc.Mount{Volume: v.ID, Path: "/mnt/a b"}
	wantMounts("a new sandbox", sb, mount)
	if body := c.want(http.StatusOK, "GET", "/sandboxes/"+sb.ID, "").body; !strings.Contains(body, `"volumeMounts":[{"name":"data","path":"/mnt/a b"}]`) {
		t.Errorf("got %s", body)
	}
	wantMounts("a fork", *must(c.Fork(c.ctx, sb.ID, client.ForkRequest{}))[0].Sandbox, mount)
	wantMounts("a sandbox from its snapshot", c.create(c.snapshot(sb.ID, "").ID))

	c.pause(sb.ID)
	check(t, c.DeleteVolume(c.ctx, "data"))
	c.volume("data")
	wantMounts("a sandbox whose volume's name was used again", c.resume(sb.ID), mount)
}

func TestFilesAreFreedWhateverIsInterrupted(t *testing.T) {
	c := startCluster(t)
	c.host.Intercept(string(hostrpc.PutVolume), func(_ context.Context, serve func()) error {
		serve()
		return rpc.Errorf(rpc.Internal, "the disk failed")
	})
	wantError(t, errOf(c.CreateVolume(c.ctx, client.VolumeSpec{Name: "data"})), nil, "the disk failed")
	c.wantTrees(0)

	c.host.Intercept(string(hostrpc.PutVolume), nil)
	c.volume("data")
	c.host.Intercept(string(hostrpc.DeleteVolume), func(context.Context, func()) error { return rpc.Errorf(rpc.Internal, "the store failed") })
	check(t, c.DeleteVolume(c.ctx, "data"))
	wantError(t, errOf(c.Collect(c.ctx)), nil, "the store failed")
	c.host.Intercept(string(hostrpc.DeleteVolume), nil)
	c.restart()
	c.awaitHealth()
	c.wantTrees(0)
}

func TestADeletedVolumeIsKeptForTheGracePeriodAndForItsBackups(t *testing.T) {
	c := startCluster(t)
	c.volume("stays")
	older := must(c.CreateBackup(c.ctx, io.Discard))
	v := c.volume("data")
	backup := must(c.CreateBackup(c.ctx, io.Discard))
	c.volume("newer")
	check(t, c.DeleteVolume(c.ctx, "data"), c.DeleteVolume(c.ctx, "newer"))
	later := must(c.CreateBackup(c.ctx, io.Discard))

	passes := c.host.Calls(string(hostrpc.SweepVolumes))
	c.restart()
	eventually(t, "a regular pass is made", func() bool { return c.host.Calls(string(hostrpc.SweepVolumes)) > passes })
	if volumes := c.store.Volumes(); len(volumes) != 3 || volumes[v.ID].Home != "" {
		t.Errorf("within the grace period the store has %v", volumes)
	}
	c.wantTrees(2)
	check(t, c.DeleteBackup(c.ctx, backup))
	c.wantTrees(1)
	check(t, c.DeleteBackup(c.ctx, older), c.DeleteBackup(c.ctx, later))
}

func TestADrainMovesVolumesAndTheirFormerHomeCanBeRemoved(t *testing.T) {
	c := startCluster(t)
	v := c.volume("data")
	if drain := must(c.DrainHost(c.ctx, v.Host)).Drain; drain.Done || !strings.Contains(drain.Blocked, `"data"`) {
		t.Errorf("with no other host: got %+v", drain)
	}
	wantError(t, c.RemoveHost(c.ctx, v.Host), client.ErrConflict, "persistent volumes")
	heir := c.join(simhost.Config{})
	c.awaitDrained(c.host)
	c.awaitHome(v, heir)
	if c.host.Calls(string(hostrpc.ReleaseVolume)) == 0 {
		t.Error("the home was not asked to store its last changes")
	}
	check(t, c.RemoveHost(c.ctx, v.Host))
}

func TestARecordedHomeGetsBackAVolumeThatTheStoreGivesToAnother(t *testing.T) {
	c := startCluster(t)
	v := c.volume("data")
	c.store.SetHome(v.ID, "another")
	c.content(503, v)
	c.awaitHome(v, c.host)
}

func TestAnotherHostTakesOverOnlyVolumesThatAreInTheStore(t *testing.T) {
	testsize.OnlyFull(t, "a home must be silent for 10 s")
	c := startCluster(t)
	stored, old := c.volume("stored"), c.volume("old")
	c.host.Down()
	c.host.MoveToSite(old.ID)
	c.restoreWith(old.ID, `"site":""`, `"site":"`+c.host.Site().ID+`"`)

	other := c.join(simhost.Config{})
	c.awaitHome(stored, other)
	eventually(t, "the other host has been asked for both", func() bool { return other.Calls(string(hostrpc.PutVolume)) >= 3 })
	if host := must(c.Volume(c.ctx, old.ID)).Host; host != c.host.ID() || len(c.store.Volumes()) != 1 {
		t.Fatalf("the volume is on host %s, and the store has %v", host, c.store.Volumes())
	}
	wantError(t, c.RemoveHost(c.ctx, c.host.ID()), client.ErrConflict, "only copy")

	check(t, c.host.Up())
	c.awaitHome(old, c.host)
	must(c.DrainHost(c.ctx, c.host.ID()))
	c.awaitHome(old, other)
}

// restoreWith restarts the cluster from a backup, with a text replaced in the records that have the ID.
func (c *cluster) restoreWith(id, text, with string) {
	var file, edited bytes.Buffer
	must(c.CreateBackup(c.ctx, &file))
	packed := gzip.NewWriter(&edited)
	for line := range strings.Lines(string(must(io.ReadAll(must(gzip.NewReader(&file)))))) {
		if strings.Contains(line, id) {
			line = strings.Replace(line, text, with, 1)
		}
		must(io.WriteString(packed, line))
	}
	c.stop()
	check(c.t, packed.Close(), os.RemoveAll(filepath.Join(c.dir, "raft")))
	must(controlplane.Restore(c.dir, &edited))
	c.start()
}
