package e2e

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
)

// storedDriveMiB returns the size of the layers that each drive of a capture has in the store, above
// the lowest skip[drive], and how many layers it has.
func storedDriveMiB(t *testing.T, d *harness.Dev, capture string, skip []int) (mib, layers []int) {
	t.Helper()
	store := filepath.Join(d.DataDir, "store")
	text, err := os.ReadFile(filepath.Join(store, "captures", capture))
	must(t, err)
	_, text, _ = bytes.Cut(text, []byte("\n"))
	var manifest struct{ Drives []struct{ Layers []string } }
	must(t, json.Unmarshal(text, &manifest))
	for i, n := range skip {
		var total int64
		for _, id := range manifest.Drives[i].Layers[n:] {
			packs, _ := filepath.Glob(filepath.Join(store, "layers", id+".*.pack"))
			for _, pack := range packs {
				info, err := os.Stat(pack)
				must(t, err)
				total += info.Size()
			}
		}
		mib, layers = append(mib, int(total>>20)), append(layers, len(manifest.Drives[i].Layers))
	}
	return mib, layers
}

// hostDrive returns the file or device through which a sandbox's VMM reaches a drive.
func hostDrive(t *testing.T, d *harness.Dev, sb *harness.Sandbox, drive int) string {
	t.Helper()
	fds, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", vmmOf(t, d, sb).PID))
	for _, fd := range fds {
		if target, _ := os.Readlink(fd); filepath.Base(target) == fmt.Sprint("disk", drive) {
			return fd
		}
	}
	t.Fatalf("the VMM has not opened drive %d", drive)
	return ""
}

func TestDeletedFilesLeaveLaterCaptures(t *testing.T) {
	testsize.OnlyFull(t, "it boots twice, and writes hundreds of MiB")
	d, images := harness.Shared(t), new(it.Memory)
	registry := httptest.NewServer(images)
	defer registry.Close()
	img := it.Image{Layers: []it.Layer{it.Gzip(it.Tar(it.File("name", 0o666, "extra")))}}.Manifest()
	images.Put("extra:1", img)
	tpl := d.Build(t, client.TemplateSpec{
		Name: "discard", CPUCount: 1, MemoryMB: 256,
		Drives: []client.Drive{{Image: registry.Listener.Addr().String() + "/extra@" + img.Digest(), Path: "/extra"}},
		Run:    []string{"head -c 32M /dev/urandom >/var/tmp/built; sync; rm /var/tmp/built"},
	})
	base, err := d.Client.Template(harness.Context(t), "base")
	must(t, err)
	_, baseLayers := storedDriveMiB(t, d, base.CaptureID, []int{0})
	built, templateLayers := storedDriveMiB(t, d, tpl.CaptureID, []int{baseLayers[0], 0})
	if built[0] > 4 {
		t.Errorf("a build that deleted its file of 32 MiB stored %d MiB", built[0])
	}

	sb := d.Create(t, client.CreateSandboxRequest{Template: tpl.ID})
	snapshot := func(diskOnly bool) []int {
		snap, err := d.Client.CreateSnapshot(harness.Context(t), sb.ID, client.CreateSnapshotRequest{DiskOnly: diskOnly})
		must(t, err)
		mib, _ := storedDriveMiB(t, d, snap.CaptureID, templateLayers)
		must(t, d.Client.DeleteSnapshot(harness.Context(t), snap.ID))
		return mib
	}

	// A capture of memory discards nothing itself, so it waits here for the background. The extra
	// drive's turn comes last.
	drive, err := os.Open(hostDrive(t, d, sb, 1))
	must(t, err)
	highest, err := strconv.ParseInt(sb.Sudo(t, `
		head -c 64M /dev/urandom >/var/tmp/big; head -c 16M /dev/urandom >/extra/big; sync
		python3 -c "
import fcntl, struct
f, FIBMAP = open('/extra/big'), 1
print(max(struct.unpack('i', fcntl.ioctl(f, FIBMAP, struct.pack('i', n)))[0] for n in range(4096)))"
		rm /var/tmp/big /extra/big`), 10, 64)
	must(t, err)
	harness.Eventually(t, func() error {
		block := make([]byte, 4096)
		if _, err := drive.ReadAt(block, highest*4096); err != nil || !bytes.Equal(block, make([]byte, 4096)) {
			return errors.Join(errors.New("the deleted file is still on its drive"), err)
		}
		return nil
	})
	must(t, drive.Close())
	if mib := snapshot(false); mib[0] > 4 || mib[1] > 4 {
		t.Errorf("after files of 64 and 16 MiB were deleted, the drives take %v MiB", mib)
	}

	// Each disk-only capture discards while the guest reuses the blocks that it has just freed.
	sb.Sudo(t, `mkdir /var/tmp/kept; cd /var/tmp/kept; cat >../churn.py <<'END'
import hashlib, os
while not os.path.exists('/run/stop'):
    for name, size in ('../junk', 3 << 20), (None, 100_000):
        data = os.urandom(4096) * (size // 4096)
        with open(name or hashlib.sha256(data).hexdigest(), 'wb') as f:
            f.write(data); f.flush(); os.fsync(f)
    os.remove('../junk')
os.remove('/run/stop')
END
		setsid python3 ../churn.py >/dev/null 2>&1 &`)
	for round := range 5 {
		sb.Sudo(t, fmt.Sprintf("until [ $(ls /var/tmp/kept | wc -l) -ge %d ]; do sleep 0.1; done", 4*(round+1)))
		snapshot(true)
	}
	files := sb.Sudo(t, "touch /run/stop; while [ -e /run/stop ]; do sleep 0.1; done; sync; ls /var/tmp/kept | wc -l")
	for _, boot := range []bool{false, true} {
		_, err = d.Client.Pause(harness.Context(t), sb.ID, client.PauseRequest{DiskOnly: boot})
		must(t, err)
		_, err = d.Client.Resume(harness.Context(t), sb.ID, client.ResumeRequest{})
		must(t, err)
		right := sb.Sudo(t, `echo 3 >/proc/sys/vm/drop_caches; cd /var/tmp/kept; sha256sum * | grep -cE '^(\w+)  \1$'`)
		wantEqual(t, fmt.Sprintf("files with the right hash (booted: %v)", boot), right, files)
	}

	paths := []string{hostDrive(t, d, sb, 0), hostDrive(t, d, sb, 1)}
	sb.Sudo(t, "fsfreeze -f /extra; fsfreeze -f /")
	for i, path := range paths {
		if out, err := exec.CommandContext(t.Context(), "e2fsck", "-fn", path).CombinedOutput(); err != nil || strings.Contains(string(out), "? no") {
			t.Errorf("e2fsck of drive %d: %v\n%s", i, err, out)
		}
	}
}
