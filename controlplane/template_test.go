package controlplane_test

import (
	"context"
	"errors"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

func TestAChildWaitsForItsParentAndInherits(t *testing.T) {
	c := startCluster(t)
	reached, release := c.holdReply(string(hostrpc.Build))
	must(c.CreateTemplate(c.ctx, client.TemplateSpec{
		Name: "parent", CPUCount: 1, Env: map[string]string{"A": "1"}, Run: []string{"p"}, StartCommand: "serve", ReadyCommand: "probe",
	}))
	<-reached
	spec := client.TemplateSpec{Name: "child", FromTemplate: "parent", MemoryMB: 256, Env: map[string]string{"B": "2"}, Run: []string{"c"}}
	child := must(c.CreateTemplate(c.ctx, spec))
	var sb client.Sandbox
	created := async(func() (err error) {
		sb, err = c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "child"})
		return err
	})
	release()
	check(t, created())
	c.wantGuest(sb, "base p c", "serve")

	child = must(c.Template(c.ctx, child.ID))
	want := client.TemplateSettings{
		CPUCount: 1, MemoryMB: 256, DiskMB: hostrpc.BaseDiskMiB, Env: map[string]string{"A": "1", "B": "2"}, StartCommand: "serve", ReadyCommand: "probe",
	}
	if !reflect.DeepEqual(child.Spec, spec) || !reflect.DeepEqual(child.Effective, want) || sb.MemoryMB != 256 {
		t.Errorf("the child is %+v", child)
	}
	wantError(t, errOf(c.UpdateTemplate(c.ctx, "parent", client.TemplateSpec{Name: "parent", FromTemplate: "child"})), client.ErrInvalid, "descendants")

	check(t, c.DeleteTemplate(c.ctx, "parent"))
	spec.Name = "renamed"
	if renamed := must(c.UpdateTemplate(c.ctx, "child", spec)); renamed.Build.ID != child.Build.ID {
		t.Error("a change of name began a build")
	}
	c.wantGuest(c.create("renamed"), "base p c", "serve")
}

func TestAFailedBuildSaysWhyAndStartsNothing(t *testing.T) {
	c := startCluster(t)
	b := c.await(must(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: "web", Run: []string{"fine", "fail loudly"}})))
	if b.Status != client.BuildFailed || b.Failure != "a step failed: fail loudly" || !strings.Contains(b.Log, "\nfine\n") {
		t.Errorf("the build is %+v", b)
	}
	wantError(t, errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "web"})), client.ErrConflict, "fail loudly")
	if b := c.await(must(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: "child", FromTemplate: "web"}))); b.Status != client.BuildFailed {
		t.Errorf("the build of its child is %+v", b)
	}
}

func TestTheOldBuildServesThroughAnUpdateAndAfterAFailedOne(t *testing.T) {
	c := startCluster(t)
	c.pool(client.PoolSpec{Warm: 2})
	old := must(c.Template(c.ctx, "web"))
	c.await(must(c.UpdateTemplate(c.ctx, "web", client.TemplateSpec{Name: "web", Run: []string{"fail"}})))
	if got := must(c.Template(c.ctx, "web")); !reflect.DeepEqual(got.Spec, old.Spec) || got.ActiveBuildID != old.Build.ID || got.Build.Status != client.BuildFailed {
		t.Errorf("after a failed update: %+v", got)
	}

	reached, release := c.holdReply(string(hostrpc.Build))
	update := must(c.UpdateTemplate(c.ctx, "web", client.TemplateSpec{Name: "web", Run: []string{"v2"}}))
	<-reached
	before := c.create("web")
	release()
	c.await(update)
	c.wantGuest(before, "base v1", "")
	for range 3 {
		sb := c.create("web")
		c.wantGuest(sb, "base v2", "")
		check(t, c.DeleteSandbox(c.ctx, sb.ID))
	}
	c.awaitWarm(2)
	c.awaitIdleHost(3)
	c.awaitStored(5) // base, and both builds with the layer of each
	check(t, c.DeleteSandbox(c.ctx, before.ID))
	c.awaitStored(4)
}

func TestABuildStartsOverAfterRestarts(t *testing.T) {
	c := startCluster(t)
	reached, _ := c.holdReply(string(hostrpc.Build))
	template := must(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: "web", Run: []string{"v1"}}))
	<-reached
	reached, _ = c.holdReply(string(hostrpc.Build))
	c.restart()
	<-reached
	c.host.Intercept(string(hostrpc.Build), nil)
	c.host.Down()
	check(t, c.host.Up())
	if b := c.await(template); b.Status != client.BuildReady {
		t.Fatalf("the build is %+v", b)
	}
	c.awaitIdleHost(0)
	c.awaitStored(3)
	c.wantGuest(c.create("web"), "base v1", "")
}

func TestDeletingATemplateCancelsItsBuild(t *testing.T) {
	c := startCluster(t)
	running, cancelled := make(chan struct{}), make(chan struct{})
	c.host.Intercept(string(hostrpc.Build), func(ctx context.Context, _ func()) error {
		close(running)
		<-ctx.Done()
		close(cancelled)
		return ctx.Err()
	})
	template := must(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: "web"}))
	<-running
	waiting := async(func() error { return errOf(c.WaitBuild(c.ctx, template.ID, template.Build.ID)) })
	check(t, c.DeleteTemplate(c.ctx, "web"))
	<-cancelled
	wantError(t, waiting(), client.ErrNotFound, "")
}

func TestAPoolHandsOutWarmSandboxesAndRefills(t *testing.T) {
	c := startCluster(t)
	pool := c.pool(client.PoolSpec{Warm: 2})
	warm := map[string]bool{}
	for _, g := range c.host.Guests() {
		warm[g.Sandbox] = true
		wantError(t, errOf(c.Sandbox(c.ctx, g.Sandbox)), client.ErrNotFound, "")
		wantError(t, c.DeleteSandbox(c.ctx, g.Sandbox), client.ErrNotFound, "")
	}
	if len(warm) != 2 || len(c.list()) != 0 {
		t.Fatalf("%d VMs run and %d sandboxes are listed", len(warm), len(c.list()))
	}

	_, release := c.holdReply(string(hostrpc.Start))
	plain := c.create("web")
	if updates := c.host.Calls(string(hostrpc.Update)); updates != 0 {
		t.Errorf("a plain claim made %d updates", updates)
	}
	withEnv := must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "web", Env: map[string]string{"A": "1"}}))
	if !warm[plain.ID] || !warm[withEnv.ID] || plain.ID == withEnv.ID || c.guest(withEnv).Env["A"] != "1" || plain.PoolID != pool.ID {
		t.Errorf("claimed %+v and %+v of %v", plain, withEnv, warm)
	}
	release()
	c.awaitWarm(2)

	wantError(t, c.DeleteTemplate(c.ctx, "web"), client.ErrConflict, `pool "web"`)
	wantError(t, errOf(c.CreatePool(c.ctx, client.PoolSpec{Name: "second", TemplateID: pool.Spec.TemplateID})), client.ErrConflict, "already")
	pool.Spec.Warm = 1
	must(c.UpdatePool(c.ctx, pool.ID, pool.Spec))
	c.awaitWarm(1)
	check(t, c.DeletePool(c.ctx, pool.ID))
	check(t, c.DeleteTemplate(c.ctx, "web"))
	c.awaitIdleHost(2)
	c.pause(plain.ID)
	c.wantGuest(c.resume(plain.ID), "base v1", "")
}

func TestAPoolNeverHandsOutADeadOrTaintedSandbox(t *testing.T) {
	c := startCluster(t)
	c.pool(client.PoolSpec{Warm: 1})
	c.host.Wipe()
	check(t, c.DeleteSandbox(c.ctx, c.guest(c.create("web")).Sandbox))
	c.awaitWarm(1)

	// The server stops after giving a warm VM one caller's variables.
	reached, _ := c.holdReply(string(hostrpc.Update))
	claiming := async(func() error {
		return errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "web", Env: map[string]string{"SECRET": "1"}}))
	})
	<-reached
	c.host.Intercept(string(hostrpc.Update), nil)
	c.stop()
	wantError(t, claiming(), nil, "")
	c.start()
	c.awaitWarm(1)
	if env := c.guest(c.create("web")).Env; len(env) != 0 {
		t.Errorf("the next caller's sandbox has %v", env)
	}
}

func TestABurstGetsExactlyThePoolsLimit(t *testing.T) {
	c := startCluster(t)
	c.pool(client.PoolSpec{Warm: 2, MaxSandboxes: 5})
	var created atomic.Int32
	var wg sync.WaitGroup
	for range 30 {
		wg.Go(func() {
			if _, err := c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "web"}); err == nil {
				created.Add(1)
			} else if !errors.Is(err, client.ErrBusy) {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if created.Load() != 5 || must(c.Pool(c.ctx, "web")).Status.InUse != 5 {
		t.Fatalf("%d creates succeeded", created.Load())
	}
	if res := c.want(429, "POST", "/v2/sandboxes", `{"templateID":"web"}`); res.header.Get("Retry-After") == "" {
		t.Error("a refusal has no Retry-After")
	}
	first := c.list()[0]
	wantError(t, errOf(c.Fork(c.ctx, first.ID, client.ForkRequest{})), client.ErrBusy, "limit")
	c.pause(first.ID)
	c.create("web")
	wantError(t, errOf(c.Resume(c.ctx, first.ID, client.ResumeRequest{})), client.ErrBusy, "limit")
}

func TestSandboxesSpillToOtherHostsUntilAllAreFull(t *testing.T) {
	c := startBare(t)
	a, b := c.join(simhost.Config{MaxVMs: 2}), c.join(simhost.Config{MaxVMs: 1})
	c.awaitHealth()
	for range 3 {
		c.wantGuest(c.create("base"), "base", "")
	}
	if len(a.Guests()) != 2 || len(b.Guests()) != 1 {
		t.Errorf("the hosts run %d and %d", len(a.Guests()), len(b.Guests()))
	}
	wantError(t, errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{})), client.ErrBusy, "full")
}

func TestAHostOfAnotherClassGetsItsOwnCaptures(t *testing.T) {
	c := startCluster(t)
	template := c.build(client.TemplateSpec{Name: "web", Run: []string{"v1"}, StartCommand: "serve"})
	sb := c.create("web")
	c.write(sb, "work")
	must(c.Pause(c.ctx, sb.ID, client.PauseRequest{WaitDurable: true}))
	c.host.Upgrade("newer")
	eventually(t, "the new class is known", func() bool { return must(c.Hosts(c.ctx))[0].Class.CPU == "newer" })

	c.wantGuest(c.create("web"), "base v1", "serve")
	c.create("web")
	if builds := c.host.Builds()[2:]; len(builds) != 1 || builds[0].From != template.CaptureID || len(builds[0].Steps) != 0 {
		t.Errorf("the host ran %+v", builds)
	}
	c.awaitHealth()
	wantError(t, errOf(c.Resume(c.ctx, sb.ID, client.ResumeRequest{})), client.ErrConflict, "from its disk")
	c.wantGuest(must(c.Resume(c.ctx, sb.ID, client.ResumeRequest{DiskOnly: true})), "work", "")
}
