package e2e

import (
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
)

// printSize prints the guest's CPUs, its memory in units of 256 MiB and its disk in GiB. It rounds up, since
// the kernel and the file system keep some for themselves.
const printSize = `
	read -r _ kib _ </proc/meminfo
	echo $($busybox nproc) $((kib / 262144 + 1)) $(($($busybox stat -f -c '%b * %S' /) / 1073741824 + 1))`

func TestAGuestHasTheSizeThatItsCreateAskedFor(t *testing.T) {
	testsize.OnlyFull(t, "it boots three machines")
	d, images := harness.Shared(t), new(it.Memory)
	registry := httptest.NewServer(images)
	defer registry.Close()
	images.Put("sized:1", it.Image{Layers: []it.Layer{it.Plain(busyboxLayer(t))}}.Manifest())
	image := registry.Listener.Addr().String() + "/sized:1"
	start := func(args ...string) *harness.Sandbox {
		id := strings.TrimSpace(d.Warren(t, append([]string{"start", "--timeout=1h"}, args...)...).OK(t))
		return d.Attach(t, ensure.Value(d.Client.Sandbox(harness.Context(t), id)))
	}

	tpl := d.Build(t, client.TemplateSpec{
		Name: "sized", CPUCount: 1, MemoryMB: 256, Env: map[string]string{"FROM": "template"}, Drives: []client.Drive{{Image: image, Path: "/mnt/tools"}},
		StartCommand: "echo $FROM $(nproc) >/dev/shm/started; exec sleep 99999", ReadyCommand: "test -s /dev/shm/started",
	})
	sb := start(tpl.ID, "--cpu-count=2", "--memory-mb=768", "--disk-mb=10240")
	const check = printSize + "; echo $FROM $(cat /dev/shm/started) $(ls /mnt/tools/bin/busybox) $(grep -lx sleep /proc/*/comm | wc -l)"
	const want = "2 3 10\ntemplate template 2 /mnt/tools/bin/busybox 1"
	wantEqual(t, "the template at another size", sb.Sh(t, check), want)

	// What descends from the size needs neither the template nor the size's own record.
	children := ensure.Value(d.Client.Fork(harness.Context(t), sb.ID, client.ForkRequest{}))
	if children[0].Error != nil {
		t.Fatal(children[0].Error)
	}
	child := d.Attach(t, *children[0].Sandbox)
	sb.Delete(t)
	ensure.Value(d.Client.Pause(harness.Context(t), child.ID, client.PauseRequest{}))
	must(t, d.Client.DeleteTemplate(harness.Context(t), tpl.ID))
	ensure.Value(d.Client.Collect(harness.Context(t)))
	ensure.Value(d.Client.Resume(harness.Context(t), child.ID, client.ResumeRequest{}))
	wantEqual(t, "its fork, after a pause", child.Sh(t, check), want)

	wantEqual(t, "the image", start(image, "--cpu-count=1", "--memory-mb=4096", "--disk-mb=12288").Sh(t, "busybox=busybox"+printSize), "1 16 12")
	must(t, d.Client.EvictImage(harness.Context(t), image))
}
