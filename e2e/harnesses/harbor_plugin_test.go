package harnesses

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
)

// newPluginUser installs examples/harbor, and returns the guide's command for it.
func newPluginUser(t *testing.T, quota client.Resources) (u *user, command string) {
	t.Helper()
	u = newUser(t, "harbor", quota)
	u.useRole(t, client.RoleOperator)
	root := harness.Root(t)
	u.run(t, fmt.Sprintf("%q pip install --offline --no-cache --no-deps --no-build-isolation --python python --target packages %q",
		filepath.Join(root, ".tools/venv/bin/uv"), filepath.Join(root, "examples/harbor"))).OK(t)
	u.env = append(u.env, "PYTHONPATH="+filepath.Join(u.dir, "packages"))
	return u, u.block(t, "-e warren_harbor:WarrenEnvironment")
}

// watchSandboxes lists the sandboxes of a job until the result is called, which returns them by trial.
func (u *user) watchSandboxes(t *testing.T, job string) func() map[string]client.Sandbox {
	ctx, cancel := context.WithCancel(t.Context())
	api, seen, done := u.api, map[string]client.Sandbox{}, make(chan struct{})
	go func() {
		defer close(done)
		for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
			page, _ := api.Sandboxes(ctx, client.SandboxFilter{Metadata: map[string]string{"harbor.job_name": job}}) // the next round asks again
			for _, sb := range page.Items {
				seen[sb.Metadata["harbor.trial_name"]] = sb
			}
		}
	}()
	return func() map[string]client.Sandbox {
		cancel()
		<-done
		return seen
	}
}

func TestHarborPlugin(t *testing.T) {
	u, command := newPluginUser(t, client.Resources{Sandboxes: 1})
	u.useTasks(t, "multi-stage", "image", "no-internet")

	stop := u.watchSandboxes(t, "oracle")
	trials := u.runJob(t, command, "oracle", "", 3)
	sandboxes := stop()
	wantReward(t, trials, 1)
	u.wantQuotaReached(t)
	for _, tr := range trials {
		if sb := sandboxes[tr.Name]; tr.Config.JobID == "" || sb.Metadata["harbor.job_id"] != tr.Config.JobID || sb.MemoryMB != 512 {
			t.Errorf("%s of the job %s had the sandbox %+v", tr.Name, tr.Config.JobID, sb)
		}
	}

	// A task that cannot be built has an error, and not a grade.
	u.useTasks(t, "multi-stage")
	u.write(t, "tasks/multi-stage/environment/Dockerfile", "FROM debian:12\nCOPY missing.txt /\n")
	wantError(t, u.runJob(t, command, "broken", "", 1), "missing.txt")

	// The templates exist now.
	u.useRole(t, client.RoleUser)
	u.useTasks(t, "multi-stage", "image")
	wantReward(t, u.runJob(t, command, "nop", "-a nop", 2), 0)

	if got := u.run(t, command, "E2B_API_URL="); got.Code == 0 || !strings.Contains(got.Stdout+got.Stderr, "Set E2B_API_URL") {
		t.Errorf("without Warren's URL, got %+v", got)
	}
}

// program returns a program on PATH as a file of an image.
func program(t *testing.T, name, path string) it.Entry {
	t.Helper()
	found, err := exec.LookPath(name)
	if err != nil {
		t.Skipf("%s is not installed: run `sudo scripts/deps.sh test validators`", name)
	}
	return it.File(path, 0o755, string(ensure.Value(os.ReadFile(found))))
}

// serveComposeImages serves stand-ins: Debian with Docker for docker:28-dind, and BusyBox for the services.
func serveComposeImages(t *testing.T) {
	t.Helper()
	layers, err := it.DockerLayers()
	must(t, err)
	layers = append(layers, it.Plain(it.Tar(
		program(t, "docker-compose", "usr/local/lib/docker/cli-plugins/docker-compose"),
		it.File("etc/docker/daemon.json", 0o644, fmt.Sprintf(`{"registry-mirrors": ["http://%s"], "insecure-registries": [%[1]q]}`, mirrorAddress)),
	)))
	mirror.Put("library/docker:28-dind", it.Image{Layers: layers, Env: []string{"DOCKER_BUILDKIT=0"}}.Manifest())

	files := []it.Entry{
		it.Dir("bin"), it.Dir("etc"), it.Dir("tmp"), program(t, "busybox", "bin/busybox"),
		it.File("etc/passwd", 0o644, "root:x:0:0::/:/bin/sh\n"), it.File("bin/bash", 0o755, "#!/bin/sh\nexec /bin/sh \"$@\"\n"),
	}
	for applet := range strings.FieldsSeq(string(ensure.Value(exec.Command("busybox", "--list").Output()))) {
		if applet != "busybox" {
			files = append(files, it.Symlink("bin/"+applet, "busybox"))
		}
	}
	for _, name := range []string{"library/bash:5", "library/busybox:1.37"} {
		mirror.Put(name, it.Image{Layers: []it.Layer{it.Gzip(it.Tar(files...))}, Docker: true}.Manifest())
	}
}

// The task has no network, so its images are pulled before the rules begin, and its services still reach each other.
func TestHarborPluginRunsTwoServices(t *testing.T) {
	u, command := newPluginUser(t, client.Resources{})
	serveComposeImages(t)
	u.useTasks(t, "two-services")
	trials := u.runJob(t, command, "oracle", "--ek sidecar_memory_mb=768", 1)
	wantReward(t, trials, 1)
	if got := readFile(t, trials[0].dir, "artifacts/www/price.txt"); got != "42\n" {
		t.Errorf("the artifact of the second service is %q", got)
	}
}
