package e2e

import (
	"errors"
	"fmt"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
)

// countingImage publishes an image whose entrypoint adds a line to /work/runs, prints $WHO and exits with 7. That is a
// program of its own, which is found through the sandbox's PATH.
func countingImage(t *testing.T) string {
	t.Helper()
	script := it.Tar(it.File("bin/count", 0o755, "#!/bin/sh\necho $WHO >> runs\necho $1 $WHO\nexit 7\n"))
	images := new(it.Memory)
	images.Put("counting:1", it.Image{
		Layers: compressed(busyboxLayer(t), script), Env: []string{"PATH=/bin"}, Workdir: "/work", Entrypoint: []string{"count"}, Cmd: []string{"hello"},
	}.Manifest())
	registry := httptest.NewServer(images)
	t.Cleanup(registry.Close)
	return registry.Listener.Addr().String() + "/counting:1"
}

func wantRuns(t *testing.T, d *harness.Dev, sb *harness.Sandbox, output, runs string) {
	t.Helper()
	logs := d.Warren(t, "logs", "--entrypoint", "--follow", sb.ID)
	wantEqual(t, "the entrypoint's code and output", fmt.Sprint(logs.Code, " ", logs.Stdout), "7 "+output+"\n")
	wantEqual(t, "the runs", strings.Join(strings.Fields(sb.Sh(t, "cat /work/runs")), " "), runs)
}

func wantNoEntrypoint(t *testing.T, d *harness.Dev, req client.CreateSandboxRequest, why string) {
	t.Helper()
	before := len(listed(t, d))
	if _, err := d.Client.CreateSandbox(harness.Context(t), req); !errors.Is(err, client.ErrInvalid) || !strings.Contains(err.Error(), why) {
		t.Errorf("got %v, want a refusal with %q", err, why)
	}
	wantEqual(t, "sandboxes after a refusal", len(listed(t, d)), before)
}

func TestAnEntrypointRunsOnceForEachBoot(t *testing.T) {
	testsize.OnlyFull(t, "it boots three machines")
	d, image := harness.Shared(t), countingImage(t)
	who := func(name string) map[string]string { return map[string]string{"WHO": name} }
	lost := map[string]string{"PATH": "/nowhere"}

	unasked := d.Create(t, client.CreateSandboxRequest{Template: image})
	if log := d.Warren(t, "logs", unasked.ID).OK(t); !strings.Contains(log, "ENTRYPOINT and CMD were not run") || !strings.Contains(log, "count hello") {
		t.Errorf("the log of a sandbox without its entrypoint is:\n%s", log)
	}
	unasked.Sh(t, "test ! -e /work/runs")
	wantNoEntrypoint(t, d, client.CreateSandboxRequest{Template: image, Entrypoint: true, Env: lost}, "cannot run 'count'")
	wantNoEntrypoint(t, d, client.CreateSandboxRequest{Entrypoint: true}, "no ENTRYPOINT and no CMD")

	id := strings.TrimSpace(d.Warren(t, "start", image, "--entrypoint", "--timeout", "1h", "--env", "WHO=ann").OK(t))
	sb := d.Attach(t, ensure.Value(d.Client.Sandbox(harness.Context(t), id)))
	wantRuns(t, d, sb, "hello ann", "ann")
	children := ensure.Value(d.Client.Fork(harness.Context(t), sb.ID, client.ForkRequest{}))
	wantRuns(t, d, d.Attach(t, *children[0].Sandbox), "hello ann", "ann")
	for _, step := range []struct {
		diskOnly bool
		runs     string
	}{{false, "ann"}, {true, "ann ann"}} {
		ensure.Value(d.Client.Pause(harness.Context(t), sb.ID, client.PauseRequest{DiskOnly: step.diskOnly}))
		ensure.Value(d.Client.Resume(harness.Context(t), sb.ID, client.ResumeRequest{TimeoutSeconds: 3600}))
		wantRuns(t, d, sb, "hello ann", step.runs)
	}

	// A template's runs in each sandbox with that one's variables, and not in the build or the pool.
	tpl := d.Build(t, client.TemplateSpec{Name: "counting", Dockerfile: "FROM " + image + "\nCMD [\"welcome\"]", MemoryMB: 256, Entrypoint: true})
	cold := d.Create(t, client.CreateSandboxRequest{Template: tpl.ID, Env: who("bob")})
	wantRuns(t, d, cold, "welcome bob", "bob")
	cold.Delete(t) // or the pool would count it
	pool := d.Pool(t, client.PoolSpec{Name: "counting", TemplateID: tpl.ID, Warm: 1})
	wantNoEntrypoint(t, d, client.CreateSandboxRequest{Template: tpl.ID, Env: lost}, "cannot run 'count'")
	d.AwaitPool(t, pool.ID, client.PoolStatus{Ready: 1})
	wantRuns(t, d, d.Create(t, client.CreateSandboxRequest{Template: tpl.ID, Env: who("cy")}), "welcome cy", "cy")
}
