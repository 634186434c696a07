package e2e

import (
	"net/http/httptest"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestDrivesSurviveEveryKindOfCapture(t *testing.T) {
	if harness.Lab() && !testsize.Asked() {
		t.Skip("its two boots take minutes in the lab; WARREN_TEST_FULL=1 runs it")
	}
	d, images := harness.Shared(t), new(it.Memory)
	registry := httptest.NewServer(images)
	defer registry.Close()
	var drives []client.Drive
	for _, name := range []string{"data", "tools"} {
		img := it.Image{Layers: []it.Layer{it.Gzip(it.Tar(it.File("name", 0o666, name)))}}.Manifest()
		images.Put(name+":1", img)
		drives = append(drives, client.Drive{Image: registry.Listener.Addr().String() + "/" + name + "@" + img.Digest(), Path: "/mnt/my " + name, ReadOnly: name == "data"})
	}
	tpl := d.Build(t, client.TemplateSpec{Name: "drives", CPUCount: 1, MemoryMB: 256, Drives: drives, Run: []string{"echo -n +built >>'/mnt/my tools/name'"}})

	// The drives need neither the registry nor the images' records.
	registry.Close()
	for _, drive := range drives {
		must(t, d.Client.EvictImage(harness.Context(t), drive.Image))
	}
	_, err := d.Client.Collect(harness.Context(t))
	must(t, err)
	wantNames := func(when string, sb *harness.Sandbox, tools string) {
		t.Helper()
		wantEqual(t, when, fileIn(t, sb, "/mnt/my data/name")+" "+fileIn(t, sb, "/mnt/my tools/name"), "data "+tools)
	}

	sb := d.Create(t, client.CreateSandboxRequest{Template: tpl.ID})
	got := sb.Sudo(t, `
		echo -n +parent >>'/mnt/my tools/name'
		mount -o remount,rw '/mnt/my data'
		echo changed >'/mnt/my data/name' || echo file refused
		blockdev --setrw /dev/vdb
		dd if=/dev/zero of=/dev/vdb count=8 conv=fsync || echo device refused`)
	wantEqual(t, "root's writes to the read-only drive", got, "file refused\ndevice refused")

	children, err := d.Client.Fork(harness.Context(t), sb.ID, client.ForkRequest{})
	must(t, err)
	if children[0].Error != nil {
		t.Fatal(children[0].Error)
	}
	child := d.Attach(t, *children[0].Sandbox)
	child.Sh(t, "echo -n +child >>'/mnt/my tools/name'; sync")
	wantNames("the parent after a fork", sb, "tools+built+parent")
	sb.Delete(t)

	_, err = d.Client.Pause(harness.Context(t), child.ID, client.PauseRequest{})
	must(t, err)
	_, err = d.Client.Resume(harness.Context(t), child.ID, client.ResumeRequest{DiskOnly: true})
	must(t, err)
	wantNames("the child after a boot from its disks", child, "tools+built+parent+child")
	wantEqual(t, "which drives are read-only", child.Sh(t, "echo $(cat /sys/block/vd[abc]/ro)"), "0 1 0")
}
