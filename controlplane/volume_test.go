package controlplane_test

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
	"github.com/warren-vm/warren/internal/simhost"
)

func (c *cluster) volume(name string) client.Volume {
	return must(c.CreateVolume(c.ctx, client.VolumeSpec{Name: name}))
}

func (c *cluster) content(status int, v client.Volume, header ...string) response {
	c.t.Helper()
	return c.want(status, "PUT", "/volumecontent/"+v.ID+"/file?path=%2Fa+%25", "bytes", append(header, "Authorization", "Bearer "+v.Token)...)
}

func (c *cluster) awaitNoTrees(h *simhost.Host) {
	eventually(c.t, "the host has no trees", func() bool { return len(h.Site().Trees()) == 0 })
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
	if limit := c.host.Site().Trees()[made.VolumeID]; limit != 3<<20 || v.Token != made.Token || v.Host != c.host.ID() {
		t.Errorf("got %+v, and a limit of %d", v, limit)
	}

	var echo simhost.Echo
	c.content(200, v, hostrpc.HeaderSandbox, "x").into(&echo)
	if want := (simhost.Echo{Host: v.Host, Method: "PUT", URI: hostrpc.TreeContentPath + v.ID + "/file?path=%2Fa+%25", Body: "bytes"}); echo != want {
		t.Errorf("got %+v, want %+v", echo, want)
	}
	c.content(401, client.Volume{ID: v.ID, Token: other.Token})
	c.content(401, client.Volume{ID: "missing"})
	c.host.Intercept(hostrpc.TreeContentPath+v.ID+"/file", func(context.Context, func()) error { return rpc.Errorf(rpc.NotFound, "no such path") })
	var refusal struct{ Code, Message string }
	if c.content(404, v).into(&refusal); refusal.Code != "404" || refusal.Message != "no such path" {
		t.Errorf("got %+v", refusal)
	}

	c.want(204, "DELETE", "/volumes/"+v.ID, "")
	c.want(404, "DELETE", "/volumes/"+v.ID, "")
	c.content(401, v)
	check(t, c.DeleteVolume(c.ctx, "other"))
	c.awaitNoTrees(c.host)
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
	mount := hostrpc.Mount{Tree: v.ID, Path: "/mnt/a b"}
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
	c.host.Intercept(string(hostrpc.PutTree), func(_ context.Context, serve func()) error {
		serve()
		return rpc.Errorf(rpc.Internal, "the disk failed")
	})
	wantError(t, errOf(c.CreateVolume(c.ctx, client.VolumeSpec{Name: "data"})), nil, "the disk failed")
	c.awaitNoTrees(c.host)

	c.host.Intercept(string(hostrpc.PutTree), nil)
	c.volume("data")
	c.host.Intercept(string(hostrpc.DeleteTree), func(context.Context, func()) error { panic(http.ErrAbortHandler) })
	check(t, c.DeleteVolume(c.ctx, "data"))
	c.stop()
	if len(c.host.Site().Trees()) != 1 {
		t.Fatal("the delete was not interrupted")
	}
	c.host.Intercept(string(hostrpc.DeleteTree), nil)
	c.start()
	c.awaitNoTrees(c.host)
}

func TestAVolumesHomeIsDrainedOnlyToAHostWithItsFiles(t *testing.T) {
	c := startCluster(t)
	v := c.volume("data")
	c.join(simhost.Config{})
	eventually(t, "both hosts report", func() bool { return len(must(c.Hosts(c.ctx))) == 2 })
	if drain := must(c.DrainHost(c.ctx, v.Host)).Drain; drain.Done || !strings.Contains(drain.Blocked, `"data"`) {
		t.Errorf("got %+v", drain)
	}
	wantError(t, c.RemoveHost(c.ctx, v.Host), client.ErrConflict, "persistent volumes")
	if other := c.volume("other"); other.Host == v.Host {
		t.Error("a draining host got a volume")
	}

	heir := c.join(simhost.Config{Site: c.host.Site()})
	eventually(t, "the drain is done", func() bool { return must(c.Host(c.ctx, v.Host)).Drain.Done })
	check(t, c.RemoveHost(c.ctx, v.Host))
	var echo simhost.Echo
	if c.content(200, v).into(&echo); echo.Host != heir.ID() {
		t.Errorf("host %s serves the volume", echo.Host)
	}
	check(t, c.DeleteVolume(c.ctx, v.ID))
	c.awaitNoTrees(heir)
}
