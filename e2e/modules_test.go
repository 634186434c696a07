package e2e

import (
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestModulesLoadOnDemand(t *testing.T) {
	d := harness.Shared(t)
	sb := d.Create(t, client.CreateSandboxRequest{})
	wantEqual(t, "the modules that nothing has asked for", sb.Sh(t, `grep -v -e ^virtio -e failover -e ^overlay /proc/modules || true`), "")
	sb.Sudo(t, `ip link add b0 type bridge`)

	_, err := d.Client.Pause(harness.Context(t), sb.ID, client.PauseRequest{Quick: true})
	must(t, err)
	_, err = d.Client.Resume(harness.Context(t), sb.ID, client.ResumeRequest{})
	must(t, err)
	sb.Sh(t, `: </dev/net/tun`)
	sb.Sudo(t, `set -e
		ip link add v0 type veth peer name v1
		tc qdisc add dev v0 root netem delay 1ms
		ip link add w0 type wireguard
		mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
		truncate -s 1M /tmp/disk; losetup -f /tmp/disk
		modprobe dummy`)

	// The disk gets what is written to /lib/modules, and none of the modules.
	wantEqual(t, "the disk's /lib/modules", sb.Sudo(t, `set -e
		ln -s /usr/src /lib/modules/$(uname -r)/build
		mount --bind / /mnt; find /mnt/usr/lib/modules ! -type d -printf '%f\n'`), "build")
}

func TestSudoAndSuKeepTheLimits(t *testing.T) {
	sb := harness.Shared(t).Create(t, client.CreateSandboxRequest{})
	const limits = `grep -v core /proc/self/limits` // sudo forbids core dumps on purpose
	want := sb.Sh(t, limits)
	wantEqual(t, "the limits under sudo", sb.Sh(t, "sudo "+limits), want)
	wantEqual(t, "the limits under su", sb.Sudo(t, "su user -c '"+limits+"'"), want)
}

func TestTheSmallestGuestHasModulesWithoutAnyOfTheImagesTools(t *testing.T) {
	testsize.OnlyFull(t, "it converts and boots an image")
	d := harness.Shared(t)
	image := startDockerRegistry(t, false).push(t, d, "bare:1", it.Image{Layers: compressed(busyboxLayer(t))}.Manifest())
	template := d.Build(t, client.TemplateSpec{Name: "smallest", Image: image, CPUCount: 1, MemoryMB: 128})
	sb := d.Create(t, client.CreateSandboxRequest{Template: template.ID})
	sb.Sudo(t, `busybox ip link add b0 type bridge && ! test -e /lib`)
	t.Log(sb.Sh(t, "busybox free; cat /sys/fs/cgroup/commands/memory.max"))
}
