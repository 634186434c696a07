package e2e

import (
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/terraform-plugin-testing/helper/resource"
	"github.com/hashicorp/terraform-plugin-testing/plancheck"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

// volume reaches a persistent volume through the content API.
type volume struct {
	client.Volume
	endpoint string
}

func newVolume(t *testing.T, api *client.Client, endpoints, name string) volume {
	t.Helper()
	v, err := api.CreateVolume(harness.Context(t), client.VolumeSpec{Name: name})
	must(t, err)
	t.Cleanup(func() { _ = api.DeleteVolume(harness.Context(t), v.ID) }) // the test may have
	first, _, _ := strings.Cut(endpoints, ",")
	return volume{v, first}
}

func (v volume) file(t *testing.T, method, path, body string) string {
	t.Helper()
	query := url.Values{"path": {path}}
	if method == http.MethodPut {
		query.Set("force", "true")
	}
	status, reply := harness.Request(t, method, v.endpoint+"/volumecontent/"+v.ID+"/file?"+query.Encode(),
		http.Header{"Authorization": {"Bearer " + v.Token}}, strings.NewReader(body))
	if status/100 != 2 {
		t.Fatalf("%s %s: %d %s", method, path, status, reply)
	}
	return reply
}

// startCounting leaves a process that has its directory and its output on the volume. It numbers
// lines without a pause until /tmp/stop exists, and notes in /tmp/ended how that went.
func startCounting(t *testing.T, sb *harness.Sandbox) {
	t.Helper()
	startCountingWith(t, sb, "echo $i >&3")
}

func startCountingWith(t *testing.T, sb *harness.Sandbox, write string) {
	t.Helper()
	sb.Sh(t, `mkdir /data/work; cd /data/work; echo here > marker
		( i=0; while [ ! -e /tmp/stop ]; do i=$((i+1)); `+write+` || break; done; echo $i $(cat marker) > /tmp/ended ) 3>> ../count >/tmp/errors 2>&1 &`)
	awaitCounting(t, sb)
}

func awaitCounting(t *testing.T, sb *harness.Sandbox) {
	t.Helper()
	sb.Sh(t, `n=$(wc -c < /data/count); while [ $(wc -c < /data/count) = $n ]; do [ ! -e /tmp/ended ] || { cat /tmp/errors; exit 1; }; done`)
}

// stopCounting returns the last number that was written.
func stopCounting(t *testing.T, sb *harness.Sandbox) (last int) {
	t.Helper()
	out := sb.Sh(t, `touch /tmp/stop; until [ -s /tmp/ended ]; do :; done; cat /tmp/errors /tmp/ended`)
	if _, err := fmt.Sscanf(out, "%d here", &last); err != nil {
		t.Fatalf("the counter ended with %q", out)
	}
	return last
}

func wantCounted(t *testing.T, v volume, last int) {
	t.Helper()
	lines := strings.Fields(v.file(t, http.MethodGet, "/count", ""))
	for i, line := range lines {
		if line != fmt.Sprint(i+1) {
			t.Fatalf("line %d of the count is %q", i+1, line)
		}
	}
	wantEqual(t, "lines", len(lines), last)
}

func TestPublishedSDKsUseVolumes(t *testing.T) {
	for interpreter, program := range map[string]string{".tools/venv/bin/python": "volumes.py", ".tools/bin/node": "volumes.ts"} {
		t.Run(program, func(t *testing.T) {
			d := harness.Shared(t)
			interpreter := filepath.Join(harness.Root(t), interpreter)
			if _, err := os.Stat(interpreter); err != nil && harness.Lab() {
				t.Skipf("the lab has no %s", interpreter)
			}
			wantEqual(t, "output", harness.Exec(t, d.Command(t, interpreter, filepath.Join(harness.Root(t), "e2e/sdk", program))).OK(t), "done")
		})
	}
}

func TestAMountLastsThroughASandboxsLife(t *testing.T) {
	d := harness.Shared(t)
	ctx, api := t.Context(), d.Client
	v := newVolume(t, api, d.Endpoint, "life")
	sb := d.Create(t, client.CreateSandboxRequest{Mounts: []client.Mount{{Volume: "life", Path: "/data"}}})
	v.file(t, http.MethodPut, "/note", "first")
	wantEqual(t, "the note", sb.Sh(t, "cat /data/note"), "first")
	startCounting(t, sb)

	_, err := api.Pause(ctx, sb.ID, client.PauseRequest{})
	must(t, err)
	v.file(t, http.MethodPut, "/note", "other")
	_, err = api.Resume(ctx, sb.ID, client.ResumeRequest{TimeoutSeconds: 3600})
	must(t, err)
	wantEqual(t, "the note after a resume", sb.Sh(t, "cat /data/note"), "other")
	awaitCounting(t, sb)
	if testsize.Full() {
		d.Kill(t, harness.Hostd)
		awaitCounting(t, sb)
	}
	wantCounted(t, v, stopCounting(t, sb))

	sb.Sh(t, "rm -r /tmp/stop /tmp/ended /data/count; mv /data/work /data/old")
	startCounting(t, sb)
	children, err := api.Fork(ctx, sb.ID, client.ForkRequest{TimeoutSeconds: 3600})
	must(t, err)
	child := d.Attach(t, *children[0].Sandbox)
	stopCounting(t, sb)
	awaitCounting(t, child)
	stopCounting(t, child)
	testLocks(t, d, sb, child)
	if !testsize.Full() {
		return // the rest costs a boot and three starts
	}

	snapshot, err := api.CreateSnapshot(ctx, sb.ID, client.CreateSnapshotRequest{})
	must(t, err)
	t.Cleanup(func() { must(t, api.DeleteSnapshot(harness.Context(t), snapshot.ID)) })
	child.Sh(t, "printf later 1<> /data/note")
	_, err = api.Rollback(ctx, sb.ID, client.RollbackRequest{Snapshot: snapshot.ID})
	must(t, err)
	wantEqual(t, "the note after a rollback", sb.Sh(t, "cat /data/note"), "later")

	bare := d.Create(t, client.CreateSandboxRequest{Template: snapshot.ID})
	wantEqual(t, "what a sandbox without mounts sees", bare.Sudo(t, "ls -A /data; grep -c warren-volume /proc/mounts || true"), "0")
	newVolume(t, api, d.Endpoint, "second").file(t, http.MethodPut, "/note", "second")
	other := d.Create(t, client.CreateSandboxRequest{Template: snapshot.ID, Mounts: []client.Mount{{Volume: "second", Path: "/data"}}})
	wantEqual(t, "what one with another volume sees", other.Sh(t, "cat /data/*"), "second")

	_, err = api.Pause(ctx, sb.ID, client.PauseRequest{DiskOnly: true})
	must(t, err)
	_, err = api.Resume(ctx, sb.ID, client.ResumeRequest{TimeoutSeconds: 3600})
	must(t, err)
	wantEqual(t, "the note after a boot", sb.Sh(t, "cat /data/note"), "later")

	d.Warren(t, "volume", "delete", "life").OK(t)
	if out := sb.Sh(t, "touch /data/new 2>&1 || true"); !strings.Contains(out, "Stale file handle") {
		t.Errorf("a write to a deleted volume: %q", out)
	}
}

// testLocks has a lock go through a pause of its holder, and then with the holder's process.
func testLocks(t *testing.T, d *harness.Dev, holder, rival *harness.Sandbox) {
	const try = "flock -n -E 7 /data/lock true; echo $?"
	holder.Sh(t, `( flock 3; touch /tmp/locked; exec sleep 3600 ) 3> /data/lock >/dev/null 2>&1 & echo $! > /tmp/holder; until [ -e /tmp/locked ]; do :; done`)
	wantEqual(t, "a second flock", rival.Sh(t, try), "7")
	if testsize.Full() {
		pauseAndResume := func(meanwhile func()) {
			_, err := d.Client.Pause(t.Context(), holder.ID, client.PauseRequest{})
			must(t, err)
			meanwhile()
			_, err = d.Client.Resume(t.Context(), holder.ID, client.ResumeRequest{TimeoutSeconds: 3600})
			must(t, err)
		}
		pauseAndResume(func() {})
		holder.Sh(t, "echo held > /data/guarded")
		wantEqual(t, "a second flock after a resume", rival.Sh(t, try), "7")
		pauseAndResume(func() { rival.Sh(t, "flock /data/lock true") })
		if out := holder.Sh(t, "touch /data/guarded 2>&1 || true"); !strings.Contains(out, "Input/output error") {
			t.Errorf("a change by a sandbox that has lost its lock: %q", out)
		}
	}
	holder.Sh(t, "kill $(cat /tmp/holder); until touch /data/guarded 2>/dev/null; do :; done")
	rival.Sh(t, "flock /data/lock true")
}

func TestTerraformVolumeChangesInPlace(t *testing.T) {
	d := terraformCluster(t)
	const address = "warren_volume.v"
	changed := `resource "warren_volume" "v" {
		name    = "renamed"
		size_mb = 5
	}`
	terraformSteps(t, func() error { return terraformGone(d.Client.Volume(t.Context(), "renamed")) },
		resource.TestStep{Config: `resource "warren_volume" "v" { name = "declared" }`, Check: resource.TestCheckResourceAttr(address, "size_mb", "10240")},
		resource.TestStep{Config: changed, ConfigPlanChecks: terraformPlans(address, plancheck.ResourceActionUpdate)},
		resource.TestStep{ResourceName: address, ImportState: true, ImportStateId: "renamed", ImportStateVerify: true},
	)
}

func TestAMountFollowsItsSandboxAndItsVolumeAcrossHosts(t *testing.T) {
	c := startCluster(t, harness.ClusterOptions{})
	ctx, api := t.Context(), c.Client
	v := newVolume(t, api, c.Endpoint, "roaming")
	sb := c.Create(t, client.CreateSandboxRequest{Mounts: []client.Mount{{Volume: v.ID, Path: "/data"}}})
	startCounting(t, sb)

	// Whichever host it began on, it is on the other now, and its volume is too.
	c.Warren(t, "host", "drain", sb.Host).OK(t)
	awaitCounting(t, sb)
	_, err := api.UncordonHost(ctx, sb.Host)
	must(t, err)

	// This one's home is the host that is empty now.
	far := newVolume(t, api, c.Endpoint, "far")
	wantEqual(t, "the second volume's home", far.Host, sb.Host)
	wantCounted(t, v, stopCounting(t, sb))
	sb.Delete(t)
	_, err = api.CordonHost(ctx, far.Host)
	must(t, err)
	sb = c.Create(t, client.CreateSandboxRequest{TimeoutSeconds: 3600, Mounts: []client.Mount{{Volume: far.ID, Path: "/data"}}})
	startCountingWith(t, sb, "echo $i | dd of=../count oflag=append,dsync conv=notrunc status=none")
	_, err = api.UncordonHost(ctx, far.Host)
	must(t, err)

	home := c.Host(t, far.Host)
	home.KillHostd(t)
	home.StartHostd(t)
	awaitCounting(t, sb)

	underLoad(t, c, "the home is killed", func(t *testing.T, load *harness.Load) {
		upload := strings.Repeat("uploaded ", 1<<20)
		far.file(t, http.MethodPut, "/upload", upload)
		sb.Sh(t, "echo synced > /data/synced; sync /data/synced")
		load.AllowLoss(home)
		home.Kill(t)
		began := time.Now()
		awaitCounting(t, sb)
		t.Logf("recovery: the mount answered %v after its home was killed", time.Since(began).Round(100*time.Millisecond))
		wantCounted(t, far, stopCounting(t, sb))
		wantEqual(t, "the synced file", far.file(t, http.MethodGet, "/synced", ""), "synced\n")
		if far.file(t, http.MethodGet, "/upload", "") != upload {
			t.Error("the upload has changed")
		}

		// The former home returns with its files, and must not serve from them.
		far.file(t, http.MethodPut, "/synced", "later")
		home.Start(t)
		c.AwaitWhole(t)
		c.Warren(t, "host", "drain", sb.Host).OK(t)
		wantEqual(t, "the file at its former home", sb.Sh(t, "cat /data/synced"), "later")
		c.Warren(t, "host", "uncordon", sb.Host).OK(t)
	})
}
