package controlplane_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

const buildCall = string(hostrpc.Build)

func machine(cpus, memoryMiB, diskMiB int) hostrpc.Machine {
	return hostrpc.Machine{CPUs: cpus, MemoryMiB: memoryMiB, DiskMiB: diskMiB}
}

func (c *cluster) createSized(source string, cpus, memoryMB, diskMB int) (client.Sandbox, error) {
	return c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: source, CPUCount: cpus, MemoryMB: memoryMB, DiskMB: diskMB})
}

func (c *cluster) wantShownSize(sb client.Sandbox, want hostrpc.Machine) {
	c.t.Helper()
	if got := machine(sb.CPUCount, sb.MemoryMB, sb.DiskMB); got != want {
		c.t.Errorf("the sandbox shows %+v, want %+v", got, want)
	}
}

// wantSize checks a new sandbox's record and the capture that its VM runs. It returns what made that.
func (c *cluster) wantSize(sb client.Sandbox, want hostrpc.Machine) hostrpc.BuildRequest {
	c.t.Helper()
	c.wantShownSize(sb, want)
	builds, capture := c.host.Builds(), c.guest(sb).Capture
	made := builds[slices.IndexFunc(builds, func(b hostrpc.BuildRequest) bool { return b.Capture == capture })]
	if made.Machine != want {
		c.t.Errorf("the VM was booted as %+v, want %+v", made.Machine, want)
	}
	return made
}

func TestASizeIsBootedOnceAndStaysWithItsSandbox(t *testing.T) {
	c := startCluster(t)
	web := c.build(client.TemplateSpec{Name: "web", Run: []string{"v1"}, StartCommand: "serve", ReadyCommand: "probe", Init: hostrpc.InitSystemd})
	c.Client = c.as(c.newKey("default", client.RoleUser)).Client
	builds, large := c.host.Calls(buildCall), machine(4, 2048, 10000)

	// The first caller gives up, and the others share the work that it began.
	reached, release := c.holdReply(buildCall)
	ctx, hangUp := context.WithCancel(c.ctx)
	first := async(func() error {
		return errOf(c.CreateSandbox(ctx, client.CreateSandboxRequest{Template: "web", CPUCount: 4, MemoryMB: 2048, DiskMB: 10000}))
	})
	<-reached
	hangUp()
	wantError(t, first(), context.Canceled, "")
	var waits []func() error
	for range 8 {
		waits = append(waits, async(func() error { return errOf(c.createSized("web", 4, 2048, 10000)) }))
	}
	c.wantSize(c.create("web"), machine(2, 512, 8192))
	release()
	for _, wait := range waits {
		check(t, wait())
	}

	c.restart()
	c.awaitHealth()
	sb := must(c.createSized(web.ID, 4, 2048, 10000))
	c.wantCalls(buildCall, builds+1)
	if made := c.wantSize(sb, large); made.From != web.CaptureID || made.ReadyCommand != "probe" || made.Init != hostrpc.InitSystemd || len(made.Steps) > 0 {
		t.Errorf("the size was made by %+v", made)
	}
	c.wantGuest(sb, "base v1", "serve")

	c.wantShownSize(*must(c.Fork(c.ctx, sb.ID, client.ForkRequest{}))[0].Sandbox, large)
	c.snapshot(sb.ID, "saved")
	c.pause(sb.ID)
	c.wantShownSize(c.resume(sb.ID), large)
	c.wantShownSize(must(c.Rollback(c.ctx, sb.ID, client.RollbackRequest{Snapshot: "saved"})), large)
	c.wantShownSize(must(c.createSized("saved", 4, 0, 10000)), large)
	wantError(t, errOf(c.createSized("saved", 0, 4096, 0)), client.ErrInvalid, `snapshot "saved" has 4 CPUs, 2048 MiB of memory and 10000 MiB of disk`)
	c.wantCalls(buildCall, builds+1)
}

func TestASizedSandboxIsNeverWarmButCountsInItsPool(t *testing.T) {
	c := startCluster(t)
	pool := c.pool(client.PoolSpec{Warm: 1, MaxSandboxes: 2, DenyOut: []string{"192.0.2.0/24"}})
	warm := c.host.Guests()[0].Sandbox
	sb := must(c.createSized("web", 0, 1024, 0))
	if c.wantSize(sb, machine(2, 1024, 8192)); sb.PoolID != pool.ID {
		t.Errorf("the sandbox is in pool %q", sb.PoolID)
	}
	c.wantEgress("at another size", sb, hostrpc.Egress{Within: &hostrpc.Egress{Deny: []string{"192.0.2.0/24"}}})
	if own := must(c.createSized("web", 2, 512, 8192)); own.ID != warm {
		t.Errorf("a create at the template's own size got %s, not the warm %s", own.ID, warm)
	}
	wantError(t, errOf(c.createSized("web", 0, 1024, 0)), client.ErrBusy, "limit of 2")
}

func TestSizesFollowTheirTemplate(t *testing.T) {
	c := startCluster(t)
	c.build(client.TemplateSpec{Name: "web", Run: []string{"v1"}})
	c.want(http.StatusCreated, http.MethodPost, "/templates/tags", `{"target":"web","tags":["old"]}`)
	must(c.createSized("web", 1, 0, 0))

	// A create whose build is replaced while it waits gets the new one.
	arrived := make(chan struct{})
	c.host.Intercept(buildCall, func(ctx context.Context, _ func()) error {
		close(arrived)
		<-ctx.Done()
		return ctx.Err()
	})
	var late client.Sandbox
	wait := async(func() (err error) { late, err = c.createSized("web", 3, 0, 0); return err })
	<-arrived
	c.host.Intercept(buildCall, nil)
	c.await(must(c.UpdateTemplate(c.ctx, "web", client.TemplateSpec{Name: "web", Run: []string{"v2"}})))
	c.wantGuest(must(c.createSized("web", 1, 0, 0)), "base v2", "")
	builds := c.host.Calls(buildCall)
	c.wantGuest(must(c.createSized("web:old", 1, 0, 0)), "base v1", "")
	c.wantCalls(buildCall, builds)
	c.want(http.StatusNoContent, http.MethodDelete, "/templates/tags", `{"name":"web","tags":["old"]}`)
	check(t, wait())
	c.wantGuest(late, "base v2", "")

	check(t, c.DeleteTemplate(c.ctx, "web"))
	wantError(t, errOf(c.createSized("web", 1, 0, 0)), client.ErrNotFound, "web")
	for _, sb := range c.list() {
		check(t, c.DeleteSandbox(c.ctx, sb.ID))
	}
	c.awaitStored(1)
}

func TestAnImageHasTheServersMemoryUnlessItsCreateAsks(t *testing.T) {
	c := startCluster(t)
	const ref = "r.test/app:1"
	c.store.Publish(ref, imageOf("app"))
	c.wantSize(c.create(ref), machine(2, 4096, 8192))
	c.wantSize(must(c.createSized(ref, 1, 256, 20000)), machine(1, 256, 20000))
	c.wantSize(must(c.createSized(ref, 2, 4096, 0)), machine(2, 4096, 8192))
	c.wantCalls(buildCall, 1+2)

	c.restartWith(func(cfg *controlplane.Config) { cfg.ImageMemoryMB = 1024 })
	c.wantSize(c.create(ref), machine(2, 1024, 8192))
	c.wantCalls(string(hostrpc.ResolveImage), 1)

	check(t, c.EvictImage(c.ctx, ref))
	for _, sb := range c.list() {
		check(t, c.DeleteSandbox(c.ctx, sb.ID))
	}
	c.awaitStored(1)
}

func TestSizesAreBoundedVerifiedAndEvicted(t *testing.T) {
	c := startCluster(t)
	const base, most = 1, 16
	var last client.Sandbox
	for i := range most + 2 {
		if last.ID != "" {
			check(t, c.DeleteSandbox(c.ctx, last.ID))
		}
		last = must(c.createSized("base", 0, 1000+i, 0))
	}
	c.awaitStored(base + most)
	if got := must(c.Verify(c.ctx)); got.Captures != base+most || len(got.Problems) > 0 {
		t.Errorf("verifying gives %+v", got)
	}

	c.restartWith(func(cfg *controlplane.Config) { cfg.KeepImages = time.Second })
	c.awaitStored(base + 1) // what the last sandbox runs from
	c.pause(last.ID)
	c.wantGuest(c.resume(last.ID), "base", "")
	c.wantSize(must(c.createSized("base", 0, 1000, 0)), machine(2, 1000, 8192))
}

func TestOnlyAFewSizesArePreparedAtOnce(t *testing.T) {
	c := startCluster(t)
	c.build(client.TemplateSpec{Name: "web", ReadyCommand: "probe"})
	builds := c.host.Calls(buildCall)
	_, release := c.holdReply(buildCall)
	const most = 16
	results := make(chan error)
	for i := range most + 1 {
		go func() { results <- errOf(c.createSized("web", 0, 1000+i, 0)) }()
	}
	wantError(t, <-results, client.ErrBusy, "16 other sizes")
	eventually(t, "the team has all the slow boots that it may", func() bool { return c.host.Calls(buildCall) >= builds+buildPermits/2 })
	c.host.Intercept(buildCall, nil)
	c.build(client.TemplateSpec{Name: "other"})
	c.wantCalls(buildCall, builds+buildPermits/2+1)
	release()
	for range most {
		check(t, <-results)
	}
}

func TestASizeThatCannotWorkIsRefusedWithItsCause(t *testing.T) {
	c := startBare(t)
	c.host = c.join(simhost.Config{MemoryMiB: 2048})
	c.awaitHealth()
	c.build(client.TemplateSpec{Name: "web", DiskMB: 10000, ReadyCommand: "needs 300 MiB"})
	wide := imageOf()
	wide.Overlaybd = []hostrpc.ImageLayer{{Digest: "blob"}}
	c.store.Publish("r.test/wide:1", wide)
	builds := c.host.Calls(buildCall)
	for cause, err := range map[string]error{
		"cpu_count is 33":   errOf(c.createSized("web", 33, 0, 0)),
		"cpu_count is -1":   errOf(c.createSized("web", -1, 0, 0)),
		"memory_mb is 127":  errOf(c.createSized("web", 0, 127, 0)),
		"must be from 8192": errOf(c.createSized("r.test/absent:1", 0, 0, 8191)),
		`disk_mb is 9000, and cannot be less than the 10000 MiB of template "web"`:      errOf(c.createSized("web", 0, 0, 9000)),
		"disk_mb is 9000, and cannot be less than the 65536 MiB of image r.test/wide:1": errOf(c.createSized("r.test/wide:1", 0, 0, 9000)),
		`the largest that may run template "web" has 2048 MiB`:                          errOf(c.createSized("web", 0, 2049, 0)),
		"no host is large enough for 8192 MiB":                                          errOf(c.createSized("r.test/absent:1", 0, 8192, 0)),
	} {
		wantError(t, err, client.ErrInvalid, cause)
	}
	c.wantCalls(buildCall, builds)
	wantError(t, errOf(c.createSized("web", 0, 256, 0)), client.ErrInvalid, "256 MiB of memory and 10000 MiB of disk does not boot: the ready command failed")
	c.wantSize(c.create("r.test/wide:1"), machine(2, 4096, 65536))
	c.wantCalls(string(hostrpc.ResolveImage), 1)
}

func TestASizeRunsOnHostsThatAreLargeEnoughWhateverTheirClass(t *testing.T) {
	c := startBare(t)
	c.host = c.join(simhost.Config{MemoryMiB: 2048})
	c.awaitHealth()
	large := c.join(simhost.Config{MemoryMiB: 8192, UsedMiB: 2048})
	// These leave the large host less free memory than the small one.
	for range 6 {
		if sb := must(c.createSized("base", 0, 4096, 0)); sb.Host != large.ID() {
			t.Fatal("the sandbox runs on the small host")
		}
	}
	c.snapshot(c.list()[0].ID, "saved")
	if sb := c.create("saved"); sb.Host != large.ID() {
		t.Error("the sandbox of its snapshot runs on the small host")
	}
	large.Upgrade("newer")
	eventually(t, "the size is booted for the new class", func() bool {
		_, err := c.createSized("base", 0, 4096, 0)
		return err == nil && large.Calls(buildCall) == 2
	})
	c.wantCalls(buildCall, 1)
}

func TestAQuotaCountsTheSizeThatWasAskedFor(t *testing.T) {
	c := startCluster(t)
	admin := c.Client
	must(c.CreateTeam(c.ctx, client.TeamSpec{Name: "small", Quota: client.Resources{MemoryMB: 3000}}))
	c.Client = c.as(c.newKey("small", client.RoleUser)).Client
	wantError(t, errOf(c.createSized("base", 0, 4096, 0)), client.ErrForbidden, "quota of 3000 MiB of memory")
	c.wantCalls(buildCall, 1)
	must(c.createSized("base", 3, 2048, 9000))
	wantError(t, errOf(c.createSized("base", 3, 2048, 9000)), client.ErrBusy, "quota of 3000 MiB of memory")
	if got := must(admin.Team(c.ctx, "small")).Usage; got.CPUCount != 3 || got.MemoryMB != 2048 || got.DiskMB != 9000 {
		t.Errorf("the team uses %+v", got)
	}
}

func TestE2BsOptionsSetAndBoundTheSize(t *testing.T) {
	c := startCluster(t)
	build := c.e2bReserve(`{"name":"web:v1","maxCpuCount":4,"maxMemoryMB":2048}`)
	c.e2bRun(t, build, "")
	if res := c.want(http.StatusOK, http.MethodGet, "/v2/templates", ""); !strings.Contains(res.body, `"maxCpuCount":4,"maxMemoryMB":2048`) {
		t.Errorf("the template shows %s", res.body)
	}
	body := `{"templateID":"web:` + build.BuildID + `","cpuCount":4,"memoryMB":2048}`
	var sb, again struct{ SandboxID string }
	c.want(http.StatusCreated, http.MethodPost, "/v2/sandboxes", body, "Idempotency-Key", "k").into(&sb)
	c.wantSize(c.get(sb.SandboxID), machine(4, 2048, 8192))
	if c.want(http.StatusCreated, http.MethodPost, "/v2/sandboxes", body, "Idempotency-Key", "k").into(&again); again != sb {
		t.Errorf("a retry got %v, want %v", again, sb)
	}
	c.want(http.StatusConflict, http.MethodPost, "/v2/sandboxes", strings.Replace(body, "2048", "1024", 1), "Idempotency-Key", "k")

	connect := fmt.Sprintf("/v2/sandboxes/%s/connect", sb.SandboxID)
	c.want(http.StatusOK, http.MethodPost, connect, `{"cpuCount":1}`)
	c.pause(sb.SandboxID)
	for _, bad := range []struct{ path, body, cause string }{
		{"/v2/sandboxes", `{"templateID":"web:v1","cpuCount":5}`, "at most 4 CPUs"},
		{"/v2/sandboxes", `{"templateID":"web:v1","memoryMB":2049}`, "at most 2048 MiB"},
		{"/v2/sandboxes", `{"cpuCount":0}`, "cpuCount is 0"},
		{"/v3/templates", `{"name":"a","cpuCount":4,"maxCpuCount":2}`, "maxCpuCount is 2, and must be from 4"},
		{"/v3/templates", `{"name":"a","maxMemoryMB":512}`, "maxMemoryMB is 512, and must be from 1024"},
		{connect, `{"memoryMB":1024}`, "cannot resume at another size"},
		{"/sandboxes/" + sb.SandboxID + "/resume", `{"cpuCount":1}`, "cannot resume at another size"},
	} {
		if res := c.want(http.StatusBadRequest, http.MethodPost, bad.path, bad.body); !strings.Contains(res.body, bad.cause) {
			t.Errorf("%s: got %s, want %q", bad.body, res.body, bad.cause)
		}
	}
	c.want(http.StatusCreated, http.MethodPost, connect, `{"cpuCount":4,"memoryMB":2048}`)
}
