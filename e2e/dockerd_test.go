package e2e

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
)

// startTwoContainers starts them on a network of their own. Each serves a file with its name.
func startTwoContainers(t *testing.T, sb *harness.Sandbox) {
	t.Helper()
	sb.Sudo(t, "mkdir -p /tmp/image/bin && cp /bin/busybox /tmp/image/bin && tar -C /tmp/image -c . | docker import - busybox")
	sb.Sudo(t, "docker network create pair")
	for _, name := range []string{"one", "two"} {
		sb.Sudo(t, fmt.Sprintf(`docker run -d --name %s --network pair -p 80 busybox busybox sh -c "echo I am %[1]s >/name; exec busybox httpd -f"`, name))
	}
}

func wantContainersToMeet(t *testing.T, when string, sb *harness.Sandbox) {
	t.Helper()
	harness.Eventually(t, func() error {
		got := sb.Run(t, harness.Script("root", `docker exec one busybox wget -qO- two/name && docker exec two busybox wget -qO- one/name`))
		if got.Stdout != "I am two\nI am one\n" {
			return fmt.Errorf("%s, the containers got %+v", when, got)
		}
		return nil
	})
}

func forkOne(t *testing.T, d *harness.Dev, sb *harness.Sandbox) *harness.Sandbox {
	t.Helper()
	forks, err := d.Client.Fork(harness.Context(t), sb.ID, client.ForkRequest{TimeoutSeconds: 3600})
	if err != nil || forks[0].Error != nil {
		t.Fatalf("fork: %v %+v", err, forks)
	}
	return d.Attach(t, *forks[0].Sandbox)
}

func pauseThenResume(t *testing.T, d *harness.Dev, sb *harness.Sandbox, diskOnly bool) {
	t.Helper()
	_, err := d.Client.Pause(harness.Context(t), sb.ID, client.PauseRequest{Quick: true, DiskOnly: diskOnly})
	must(t, err)
	// After a pause of the disk alone, the resume boots systemd and dockerd, which takes an emulator minutes.
	ctx, cancel := context.WithTimeout(t.Context(), harness.Scale(10*time.Minute))
	defer cancel()
	_, err = d.Client.Resume(ctx, sb.ID, client.ResumeRequest{TimeoutSeconds: 3600})
	must(t, err)
}

// buildSlowly is Build for a template that takes longer than the harness allows for one step.
func buildSlowly(t *testing.T, d *harness.Dev, spec client.TemplateSpec) client.Template {
	t.Helper()
	template, err := d.Client.CreateTemplate(harness.Context(t), spec)
	must(t, err)
	t.Cleanup(func() { must(t, d.Client.DeleteTemplate(harness.Context(t), template.ID)) })
	ctx, cancel := context.WithTimeout(t.Context(), harness.Scale(10*time.Minute))
	defer cancel()
	build, err := d.Client.WaitBuild(ctx, template.ID, template.Build.ID)
	if err != nil || build.Status != client.BuildReady {
		t.Fatalf("build template %s: %v %s\n%s", spec.Name, err, build.Failure, build.Log)
	}
	return template
}

func TestDockerRunsUnderSystemd(t *testing.T) {
	testsize.OnlyFullOrLab(t, "it boots systemd and dockerd")
	d := harness.Shared(t)
	layers, err := it.DockerLayers()
	must(t, err)
	image := startDockerRegistry(t, false).push(t, d, "dockerd:1", it.Image{Layers: layers}.Manifest())
	template := buildSlowly(t, d, client.TemplateSpec{
		Name: "dockerd", Image: image, Init: "systemd", CPUCount: 1, MemoryMB: 768, Run: []string{enableProbeUnit},
	})
	data := newVolume(t, d.Client, d.Endpoint, "for-systemd")
	data.file(t, "PUT", "/note", "on the volume")
	sb := d.Create(t, client.CreateSandboxRequest{Template: template.ID, Mounts: []client.Mount{{Volume: data.ID, Path: "/data"}}})

	t.Run("containers", func(t *testing.T) {
		wantEqual(t, "dockerd, which no client has woken", sb.Sudo(t, "systemctl is-active docker.service"), "active")
		startTwoContainers(t, sb)
		wantContainersToMeet(t, "at first", sb)
		pauseThenResume(t, d, sb, false)
		wantContainersToMeet(t, "after a pause", sb)
		fork := forkOne(t, d, sb)
		wantContainersToMeet(t, "in a fork", fork)
		if identity := fork.Sh(t, "cat /run/warren/identity"); !strings.Contains(identity, fork.ID) {
			t.Errorf("the fork %s has the identity %s", fork.ID, identity)
		}
		wantEqual(t, "a published port", fork.Sudo(t, `curl -fsS "169.254.77.2:$(docker port one 80 | sed -n '1s/.*://p')/name"`), "I am one")
		fork.Sudo(t, "iptables-legacy -t nat -A OUTPUT -p tcp --dport 9 -j REDIRECT --to-ports 10 && nft add table inet mine")
	})
	t.Run("commands", func(t *testing.T) { checkCommandsUnderSystemd(t, sb) })
	t.Run("login sessions", func(t *testing.T) { checkLoginSessions(t, sb) })
	t.Run("a boot from the disk", func(t *testing.T) {
		pauseThenResume(t, d, sb, true)
		wantEqual(t, "the units and their files", sb.Sudo(t, "systemctl is-active docker.service; cat /tmp/from-step /run/probe-note"),
			"active\nkept\non the volume")
	})
	t.Run("ends", func(t *testing.T) { checkEndsUnderSystemd(t, d, sb) })
	t.Run("a failed boot", func(t *testing.T) { checkFailedBootFailsTheBuild(t, d, image) })
}
