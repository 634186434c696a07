package e2e

import (
	"net/http/httptest"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
)

// holdWrites keeps what the guest writes in its memory for an hour, unless something flushes it.
const holdWrites = "echo 360000 | tee /proc/sys/vm/dirty_expire_centisecs /proc/sys/vm/dirty_writeback_centisecs >/dev/null\n"

func TestDiffListsWhatChangedAndLeavesTheSandboxAlone(t *testing.T) {
	testsize.OnlyFull(t, "it boots five machines")
	d, images := harness.Shared(t), new(it.Memory)
	registry := httptest.NewServer(images)
	defer registry.Close()
	img := it.Image{Layers: []it.Layer{it.Gzip(it.Tar(it.File("name", 0o666, "tools")))}}.Manifest()
	images.Put("diff:1", img)
	tpl := d.Build(t, client.TemplateSpec{
		Name: "diff", CPUCount: 1, MemoryMB: 256, RateLimits: client.RateLimits{MaxDiskIOPS: 100_000},
		Drives: []client.Drive{{Image: registry.Listener.Addr().String() + "/diff@" + img.Digest(), Path: "/mnt/tools"}},
		Run:    []string{"mkdir /tmp/w /tmp/w/gone; cd /tmp/w; echo 1 | tee gone/f quiet touched mapped"},
	})
	sb := d.Create(t, client.CreateSandboxRequest{Template: tpl.ID, TimeoutSeconds: 3600})
	// The template's own record is not needed.
	must(t, d.Client.DeleteTemplate(harness.Context(t), tpl.ID))
	sb.Sudo(t, holdWrites+`cd /tmp/w; rm -r gone; touch -r quiet touched; echo 2 > quiet; touch -r touched quiet; touch touched
		touch "$(printf 'a\377\nb')"; echo more >> /mnt/tools/name`)
	wantEqual(t, "against the template", d.Warren(t, "diff", sb.ID).OK(t), `C /mnt/tools/name
A "/tmp/w/a\xff\nb"
D /tmp/w/gone/
D /tmp/w/gone/f
C /tmp/w/quiet`)

	// The second write to a mapped page changes neither the file's size nor any of its times.
	sb.Sudo(t, `cd /tmp/w; echo 1 > unflushed; mkfifo /run/go /run/done
		setsid python3 -S -c '
import mmap, os
page = mmap.mmap(os.open("mapped", os.O_RDWR), 0)
for byte in b"23":
    page[0] = byte
    open("/run/done", "w").close()
    open("/run/go").read()
' >/dev/null 2>&1 </dev/null &
		cat /run/done`)
	snapshot := ensure.Value(d.Client.CreateSnapshot(harness.Context(t), sb.ID, client.CreateSnapshotRequest{}))
	defer func() { must(t, d.Client.DeleteSnapshot(harness.Context(t), snapshot.ID)) }()
	sb.Sudo(t, ": > /run/go; cat /run/done; echo 1 > /tmp/w/last")
	paused := ensure.Value(d.Client.Pause(harness.Context(t), sb.ID, client.PauseRequest{}))
	wantEqual(t, "paused, against a snapshot", d.Warren(t, "diff", sb.ID, snapshot.ID, "--path", "/tmp").OK(t), "A /tmp/w/last\nC /tmp/w/mapped")

	after := ensure.Value(d.Client.Sandbox(harness.Context(t), sb.ID))
	wantEqual(t, "the state and epoch", [2]any{after.State, after.Epoch}, [2]any{paused.State, paused.Epoch})
	awaitRunningVMs(t, d, 0)
	ensure.Value(d.Client.Resume(harness.Context(t), sb.ID, client.ResumeRequest{}))
	wantEqual(t, "its files and its process", sb.Sudo(t, ": > /run/go; cd /tmp/w; echo $(cat quiet mapped last)"), "2 3 1")
	if use := ensure.Value(d.Client.LiveUse(harness.Context(t), client.SandboxFilter{})).Items; len(use) != 1 || use[0].Sample == nil || use[0].Sample.MemoryUsedBytes == 0 {
		t.Errorf("its live use is %+v", use)
	}
	verifyStore(t, d)
}

func TestDiffReadsSandboxesOfTheFirstRelease(t *testing.T) {
	testsize.OnlyFull(t, "it builds the first release, and boots three machines")
	d := harness.Start(t, harness.Options{Bin: harness.ReleaseBin(t, harness.FirstRelease)})
	sb := d.Create(t, client.CreateSandboxRequest{TimeoutSeconds: 3600})
	sb.Sudo(t, holdWrites+"echo 1 > /etc/added; rm /etc/issue")
	ensure.Value(d.Client.Pause(harness.Context(t), sb.ID, client.PauseRequest{}))
	d.Stop(t)
	d.Options.Bin = ""
	d.Resume(t)
	wantEqual(t, "paused", d.Warren(t, "diff", sb.ID, "--path", "/etc").OK(t), "A /etc/added\nD /etc/issue")
	ensure.Value(d.Client.Resume(harness.Context(t), sb.ID, client.ResumeRequest{}))
	sb.Sudo(t, "mv /etc/added /etc/moved")
	wantEqual(t, "running", d.Warren(t, "diff", sb.ID, "--path", "/etc").OK(t), "D /etc/issue\nA /etc/moved")
}
