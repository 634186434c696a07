package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

// startOnSmallDisk returns an instance whose storage server has a file system of its own, and the default cache.
func startOnSmallDisk(t *testing.T, mib int) *harness.Dev {
	disk := t.TempDir()
	must(t, syscall.Mount("disk", disk, "tmpfs", 0, fmt.Sprintf("size=%dM", mib)))
	t.Cleanup(func() { must(t, syscall.Unmount(disk, syscall.MNT_DETACH)) })
	d := harness.Start(t, harness.Options{})
	d.Create(t, client.CreateSandboxRequest{}).Delete(t) // which waits for the template
	d.Stop(t)
	own := filepath.Join(d.DataDir, "host", "volumes")
	must(t, os.RemoveAll(own))
	must(t, os.Symlink(disk, own))
	d.Options.Env = []string{"WARREN_METRICS_LISTEN=127.0.0.1:0", "WARREN_LOG_FORMAT=json"}
	d.Resume(t)
	return d
}

// refuseUploads makes the instance's store read-only.
func refuseUploads(t *testing.T, d *harness.Dev) (allow func()) {
	store := filepath.Join(d.DataDir, "store")
	must(t, syscall.Mount(store, store, "", syscall.MS_BIND, ""))
	allow = func() { _ = syscall.Unmount(store, syscall.MNT_DETACH) } // which fails the second time
	t.Cleanup(allow)
	must(t, syscall.Mount("", store, "", syscall.MS_BIND|syscall.MS_REMOUNT|syscall.MS_RDONLY, ""))
	return allow
}

func TestASandboxThatWritesMoreThanTheHostsDiskHarmsNoOther(t *testing.T) {
	testsize.OnlyFull(t, "it starts a second Warren and writes hundreds of MiB")
	const diskMiB, writtenMiB = 256, 320
	d := startOnSmallDisk(t, diskMiB)
	greedy, bystander := d.Create(t, client.CreateSandboxRequest{}), d.Create(t, client.CreateSandboxRequest{})
	// The numbers shift the noise, so that no two mebibytes are alike.
	content := fmt.Sprintf("for i in $(seq %d); do echo $i; cat /dev/shm/noise; done", writtenMiB/4)
	want := greedy.Sudo(t, "head -c 4M /dev/urandom > /dev/shm/noise; "+content+" | cksum")

	allowUploads := refuseUploads(t, d)
	greedy.Sudo(t, "(("+content+") | dd of=/large bs=1M iflag=fullblock oflag=direct status=none; touch /dev/shm/done) > /dev/null 2>&1 &")
	harness.Eventually(t, func() error {
		_, metrics := harness.Request(t, http.MethodGet, "http://"+hostMetricsAddress(t, d)+"/metrics", nil, nil)
		if !strings.Contains(metrics, "\nwarren_host_disk_held_writers 1\n") || !strings.Contains(metrics, "\nwarren_host_disk_pressure 3\n") {
			return errors.New("no writer is held")
		}
		if hosts := d.Warren(t, "host", "list").OK(t); !strings.Contains(hosts, "short of disk") {
			return fmt.Errorf("the hosts are\n%s", hosts)
		}
		return nil
	})
	status, reply := callAPI(t, d, http.MethodPost, "/sandboxes", `{"templateID":"base"}`)
	if status != http.StatusTooManyRequests || !strings.Contains(reply, "short of disk") {
		t.Errorf("a create got %d %s", status, reply)
	}
	const readSmall = "dd if=/small bs=1M iflag=direct status=none | cksum"
	small := bystander.Sudo(t, "head -c 1M /dev/urandom > /small; sync; "+readSmall)
	d.Kill(t, harness.Hostd) // the next one finds a VMM that waits

	allowUploads()
	harness.Eventually(t, func() error {
		exit, err := greedy.Agent.Run(harness.Context(t), harness.Script("root", "until [ -e /dev/shm/done ]; do sleep 1; done"), nil, nil)
		if err == nil && exit.Code != 0 {
			t.Fatalf("the wait ended with %+v", exit)
		}
		return err
	})
	collect(t, d)
	const readLarge = "dd if=/large bs=1M iflag=direct status=none | cksum"
	wantEqual(t, "the large file", greedy.Sudo(t, readLarge), want)

	// The cache now has all that it may, and this is more than it leaves.
	bystander.Sudo(t, fmt.Sprintf("yes | head -c %dM > /dev/shm/memory", diskMiB/2))
	for _, sb := range []*harness.Sandbox{bystander, greedy} {
		_, err := d.Client.Pause(harness.Context(t), sb.ID, client.PauseRequest{})
		must(t, err)
		harness.Eventually(t, func() error {
			_, err := d.Client.Resume(harness.Context(t), sb.ID, client.ResumeRequest{})
			return err
		})
	}
	wantEqual(t, "the small file", bystander.Sudo(t, readSmall), small)
	wantEqual(t, "the large file after a pause", greedy.Sudo(t, readLarge), want)
	d.Create(t, client.CreateSandboxRequest{})
}
