package controlplane_test

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/testkit/simhost"
)

func TestAHostGetsOnlyTheLoginsThatItsWorkNeeds(t *testing.T) {
	c, dir := startBare(t), t.TempDir()
	c.host = must(simhost.Join(c.ctx, simhost.Config{Dir: dir, Server: c.clusterAddress, Token: c.secret("join.token"), Store: c.store}))
	t.Cleanup(c.host.Down)
	c.awaitHealth()
	worker, idle := must(pki.Load(dir)), must(pki.Enroll(c.ctx, pki.Host, t.TempDir(), c.clusterAddress(), c.secret("join.token")))
	other, registries := c.addTeam("other"), []string{"root.example", "drive.example", "converted.example"}
	for _, registry := range registries {
		must(c.PutRegistry(c.ctx, registry, account))
		must(other.PutRegistry(c.ctx, registry, account))
		img := privateImage(registry)
		if registry != "converted.example" {
			img.Overlaybd, img.Layers = img.Layers, nil
		}
		c.store.Publish(registry+"/a:1", img)
	}
	readable := func(host *pki.Identity, team string) (got []string) {
		transport := &http.Transport{TLSClientConfig: host.ClientTLS()}
		defer transport.CloseIdleConnections()
		to := rpc.Client{HTTP: &http.Client{Transport: transport}, Base: "https://" + c.clusterAddress()}
		for _, registry := range registries {
			login, err := hostrpc.ReadLogin.Call(c.ctx, to, hostrpc.LoginRef{Team: team, Registry: registry})
			if login.Password == account.Password {
				got = append(got, registry)
			} else if !errors.Is(err, rpc.Denied) {
				t.Errorf("the login for %s: got %v", registry, err)
			}
		}
		return got
	}
	want := func(when string, registries ...string) {
		t.Helper()
		if got := readable(worker, "default"); !slices.Equal(got, registries) {
			t.Errorf("%s the host reads the logins for %q, want %q", when, got, registries)
		}
		if got := slices.Concat(readable(worker, "other"), readable(idle, "default")); got != nil {
			t.Errorf("%s logins for %q are open to the wrong host or of the wrong team", when, got)
		}
	}
	// during checks what the host reads while it serves the method. A new leader has granted nothing.
	during := func(method string, do func(), registries ...string) {
		t.Helper()
		c.restartWith(nil)
		var checked atomic.Bool
		c.host.Intercept(method, func(_ context.Context, serve func()) error {
			if !checked.Swap(true) {
				want("during "+method, registries...)
			}
			serve()
			return nil
		})
		if do(); !checked.Load() {
			t.Errorf("the host never got %s", method)
		}
	}

	want("at first")
	c.create("base")
	c.create("converted.example/a:1")
	want("with sandboxes whose disks are in the store")
	during(string(hostrpc.LinkImage), func() { c.build(client.TemplateSpec{Name: "root", Image: "root.example/a:1"}) }, "root.example")
	during(string(hostrpc.Build), func() {
		c.build(client.TemplateSpec{Name: "both", FromTemplate: "root", Run: []string{"step"}, Drives: []client.Drive{{Image: "drive.example/a:1", Path: "/data"}}})
	}, "root.example", "drive.example")
	var sb client.Sandbox
	during(string(hostrpc.Start), func() { sb = c.create("both") }, "root.example", "drive.example")

	c.pause(sb.ID)
	c.restartWith(nil)
	want("while the sandbox is paused")
	c.resume(sb.ID)
	c.restartWith(nil)
	want("after its resume", "root.example", "drive.example")
	check(t, c.DeleteSandbox(c.ctx, sb.ID))
	want("after its end")
}
