package controlplane_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
	"github.com/warren-vm/warren/testkit/testsize"
)

var account = client.RegistryCredentials{Username: "reader", Password: "hush"}

func imageOf(layers ...string) (p simhost.Published) {
	p.Digest = fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(fmt.Sprint(layers))))
	for _, l := range layers {
		p.Layers = append(p.Layers, hostrpc.ImageLayer{Digest: "blob of " + l, DiffID: l})
	}
	return p
}

func privateImage(layers ...string) simhost.Published {
	p := imageOf(layers...)
	p.Login = hostrpc.RegistryLogin(account)
	return p
}

// restartWith restarts the control plane with other settings.
func (c *cluster) restartWith(configure func(*controlplane.Config)) {
	c.configure = configure
	c.restart()
	c.awaitHealth()
}

// addTeam returns a client with a key of a new team.
func (c *cluster) addTeam(team string) *client.Client {
	must(c.CreateTeam(c.ctx, client.TeamSpec{Name: team}))
	return c.as(c.newKey(team, client.RoleAdmin)).Client
}

func (c *cluster) wantCalls(method string, want int) {
	c.t.Helper()
	if got := c.host.Calls(method); got != want {
		c.t.Errorf("%s was called %d times, want %d", method, got, want)
	}
}

func createIn(c *client.Client, source string) error {
	return errOf(c.CreateSandbox(context.Background(), client.CreateSandboxRequest{Template: source}))
}

func TestABurstOfCreatesConvertsEachLayerOnce(t *testing.T) {
	c := startCluster(t)
	var waits []func() error
	for i := range 20 {
		ref := fmt.Sprint("r.test/task:", i)
		c.store.Publish(ref, imageOf("os", "tools", fmt.Sprint(i)))
		for range 4 {
			waits = append(waits, async(func() error { return createIn(c.Client, ref) }))
		}
	}
	for _, wait := range waits {
		check(t, wait())
	}
	c.wantGuest(c.create("r.test/task:7"), "image os tools 7", "")
	c.wantCalls(string(hostrpc.ResolveImage), 20)
	c.wantCalls(string(hostrpc.ConvertLayer), 1+2+20) // with the empty disk
	c.wantCalls(string(hostrpc.Build), 1+20)

	c.restart()
	c.awaitHealth()
	c.wantGuest(c.create("r.test/task:8"), "image os tools 8", "")
	c.wantCalls(string(hostrpc.ResolveImage), 20)
}

func TestAConversionOutlivesItsRequest(t *testing.T) {
	c := startCluster(t)
	c.store.Publish("docker.io/library/python:3", imageOf("python"))
	reached, release := c.holdReply(string(hostrpc.ConvertLayer))
	ctx, hangUp := context.WithCancel(c.ctx)
	wait := async(func() error { return errOf(c.CreateSandbox(ctx, client.CreateSandboxRequest{Template: "python:3"})) })
	<-reached
	hangUp()
	wantError(t, wait(), context.Canceled, "")
	must(c.Collect(c.ctx))
	release()
	eventually(t, "the image is booted", func() bool { return c.host.Calls(string(hostrpc.Build)) == 2 })
	c.wantGuest(c.create("python:3"), "image python", "")
	c.wantCalls(string(hostrpc.ConvertLayer), 2)
}

func TestACallerWhoCannotWaitGets429AndLaterTheError(t *testing.T) {
	testsize.OnlyFull(t, "it waits for 40 s")
	c := startCluster(t)
	_, release := c.holdReply(string(hostrpc.ResolveImage))
	const body = `{"templateID":"r.test/absent:1"}`
	if c.want(http.StatusTooManyRequests, http.MethodPost, "/sandboxes", body).header.Get("Retry-After") == "" {
		t.Error("there is no Retry-After")
	}
	release()
	c.want(http.StatusNotFound, http.MethodPost, "/sandboxes", body)
	c.wantCalls(string(hostrpc.ResolveImage), 1)
}

func TestAConversionThatHostdDiesUnderIsRepeated(t *testing.T) {
	c := startCluster(t)
	c.store.Publish("r.test/app:1", imageOf("os", "app"))
	c.host.Intercept(string(hostrpc.ConvertLayer), func(_ context.Context, serve func()) error {
		if serve(); c.host.Calls(string(hostrpc.ConvertLayer)) == 2 {
			panic(http.ErrAbortHandler)
		}
		return nil
	})
	c.wantGuest(c.create("r.test/app:1"), "image os app", "")
	c.awaitStored(1 + 3 + 2) // base, the layers, and the image's disk and machine
}

func TestTemplatesNamesNeverReachARegistry(t *testing.T) {
	c := startCluster(t)
	c.store.Publish("docker.io/library/base:2", imageOf("a stranger's"))
	for _, source := range []string{"typo", "team/typo", "gone:default", "base:2"} {
		wantError(t, createIn(c.Client, source), client.ErrNotFound, "template")
	}
	wantError(t, createIn(c.Client, "r.test/../x:1"), client.ErrInvalid, "not an image reference")
	c.wantCalls(string(hostrpc.ResolveImage), 0)
	wantError(t, createIn(c.Client, "r.test/absent:1"), client.ErrNotFound, "image r.test/absent:1: not found")
}

func TestATagThatHasMovedIsFollowed(t *testing.T) {
	c := startCluster(t)
	const ref = "r.test/app:latest"
	spec := client.TemplateSpec{Name: "app", Image: ref}
	c.store.Publish(ref, imageOf("v1"))
	c.create(ref)
	c.store.Publish(ref, imageOf("v2"))
	c.wantGuest(c.create(ref), "image v1", "") // it is still trusted

	if got := c.build(spec); got.Spec.Image != ref {
		t.Errorf("the spec is %+v", got.Spec)
	}
	c.wantGuest(c.create("app"), "image v2", "")
	c.store.Publish(ref, imageOf("v3"))
	c.await(must(c.RebuildTemplate(c.ctx, "app", spec)))
	c.wantGuest(c.create("app"), "image v3", "")
	c.wantGuest(c.create(ref), "image v3", "")

	c.restartWith(func(cfg *controlplane.Config) { cfg.TrustTags = time.Nanosecond })
	c.store.Publish(ref, imageOf("v4"))
	c.wantGuest(c.create(ref), "image v4", "")
	boots := c.host.Calls(string(hostrpc.Build))
	c.create(ref)
	c.wantCalls(string(hostrpc.Build), boots)
}

func TestUnusedImagesAndTheirLayersAreEvicted(t *testing.T) {
	c := startCluster(t)
	c.store.Publish("r.test/a:1", imageOf("os", "a"))
	c.store.Publish("r.test/b:1", imageOf("os", "b"))
	a, b := c.create("r.test/a:1"), c.create("r.test/b:1")
	check(t, c.DeleteSandbox(c.ctx, a.ID))
	const base, shared, perImage = 1, 2, 3
	c.awaitStored(base + shared + 2*perImage)
	c.restartWith(func(cfg *controlplane.Config) { cfg.MaxImages = 1; cfg.KeepImages = time.Second })
	c.awaitStored(base + 1) // what b runs from
	c.pause(b.ID)
	c.wantGuest(c.resume(b.ID), "image os b", "")
	c.wantGuest(c.create("r.test/a:1"), "image os a", "")
}

func TestOneTeamCannotStartAnothersPrivateImage(t *testing.T) {
	c := startCluster(t)
	other := c.addTeam("other")
	secret := privateImage("os", "secret")
	byTag, byDigest := "r.test/private:1", "r.test/private@"+secret.Digest
	c.store.Publish(byTag, secret)
	c.store.Publish(byDigest, secret)
	wantError(t, createIn(c.Client, byTag), client.ErrInvalid, "login refused")
	must(c.PutRegistry(c.ctx, "R.test", account))
	owned := c.create(byTag)
	c.create(byDigest)

	for _, ref := range []string{byTag, byDigest} {
		wantError(t, createIn(other, ref), client.ErrInvalid, "login refused")
	}
	wantError(t, createIn(other, owned.TemplateID), client.ErrNotFound, "")
	forged := imageOf("os", "secret")
	forged.Forged = true
	c.store.Publish("elsewhere.test/copy:1", forged)
	wantError(t, createIn(other, "elsewhere.test/copy:1"), client.ErrInvalid, "wrong digest")

	// A team that does have the blobs shares their conversion.
	conversions := c.host.Calls(string(hostrpc.ConvertLayer))
	c.store.Publish("elsewhere.test/copy:1", imageOf("os", "secret"))
	check(t, createIn(other, "elsewhere.test/copy:1"))
	c.wantCalls(string(hostrpc.VerifyLayer), 1+2)
	must(other.PutRegistry(c.ctx, "r.test", account))
	check(t, createIn(other, byTag))
	c.wantCalls(string(hostrpc.VerifyLayer), 1+2)
	c.wantCalls(string(hostrpc.ConvertLayer), conversions)
}

func TestCredentialsAreNeverReturned(t *testing.T) {
	c := startCluster(t)
	c.store.Publish("r.test/private:1", privateImage("secret"))
	c.build(client.TemplateSpec{Name: "lent", Image: "r.test/private:1", RegistryCredentials: &account})
	if b := c.await(must(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: "without", Image: "r.test/private:1"}))); !strings.Contains(b.Failure, "login refused") {
		t.Errorf("a later build without the login gives %+v", b)
	}
	must(c.PutRegistry(c.ctx, "index.docker.io", account))
	for _, path := range []string{"/warren/v1/registries", "/warren/v1/templates"} {
		if body := c.want(http.StatusOK, http.MethodGet, path, "").body; strings.Contains(body, account.Password) {
			t.Errorf("%s gives %s", path, body)
		}
	}
	if got := must(c.Registries(c.ctx)); len(got) != 1 || got[0].Host != "docker.io" || got[0].Username != account.Username {
		t.Errorf("the registries are %+v", got)
	}
	check(t, c.DeleteRegistry(c.ctx, "docker.io"))
	wantError(t, c.DeleteRegistry(c.ctx, "docker.io"), client.ErrNotFound, "docker.io")
	wantError(t, errOf(c.PutRegistry(c.ctx, "r.test", client.RegistryCredentials{Username: "only"})), client.ErrInvalid, "password")
	wantError(t, errOf(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: "both", Image: "a:1", FromTemplate: "base"})), client.ErrInvalid, "not both")
}
