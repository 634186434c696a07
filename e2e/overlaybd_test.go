package e2e

import (
	"bytes"
	"crypto/rand"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/overlaybdtest"
)

// overlaybdImage has BusyBox and a large /filler in an LZ4 layer, and /greeting in a zstd layer.
func overlaybdImage(t *testing.T, fillerBytes int) it.Image {
	t.Helper()
	needPrograms(t, "mke2fs", "debugfs", "tar")
	root, disk := t.TempDir(), filepath.Join(t.TempDir(), "disk")
	untar := exec.Command("tar", "-x", "-C", root)
	untar.Stdin = bytes.NewReader(busyboxLayer(t))
	must(t, untar.Run())
	filler := make([]byte, fillerBytes)
	rand.Read(filler)
	must(t, os.WriteFile(filepath.Join(root, "filler"), filler, 0o644))
	must(t, os.Chmod(root, 0o755))

	img := it.Image{Env: []string{"PATH=/bin", "A=image"}, Workdir: "/work"}
	var before []byte
	addLayer := func(algorithm overlaybdtest.Algorithm, argv ...string) {
		harness.Exec(t, exec.Command(argv[0], argv[1:]...)).OK(t)
		after, err := os.ReadFile(disk)
		must(t, err)
		file := overlaybdtest.LSMT(int64(len(after)), overlaybdtest.Difference(before, after))
		layer := it.Plain(overlaybdtest.Wrap(overlaybdtest.ZFile(file, algorithm, 4096)))
		layer.Annotations = map[string]string{"containerd.io/snapshot/overlaybd/blob-digest": layer.DiffID}
		img.Layers, before = append(img.Layers, layer), after
	}
	addLayer(overlaybdtest.LZ4, "mke2fs", "-q", "-t", "ext4", "-b", "4096", "-N", "512", "-d", root, disk, "64M")
	must(t, os.WriteFile(filepath.Join(root, "greeting"), []byte("hello"), 0o644))
	addLayer(overlaybdtest.Zstd, "debugfs", "-w", "-R", `write "`+root+`/greeting" greeting`, disk)
	return img
}

func TestAnOverlaybdImageRunsStraightFromItsRegistry(t *testing.T) {
	const fillerBytes = 24 << 20
	d, registry := harness.Shared(t), startDockerRegistry(t, true)
	img := overlaybdImage(t, fillerBytes)
	ref := registry.push(t, d, "blocks:1", img.Manifest())
	_, err := d.Client.PutRegistry(harness.Context(t), registry.host, registryAccount)
	must(t, err)
	t.Cleanup(func() { must(t, d.Client.DeleteRegistry(harness.Context(t), registry.host)) })

	sb := createAtOnce(t, d, []string{ref}, nil)[0]
	wantEqual(t, "the image's file and settings", sb.Run(t, envd.Shell(`echo $(cat /greeting) $A $PWD; echo kept >/written`)).OK(t), "hello image /work")
	fetched := registry.bytesOf(img.Layers[0])
	t.Logf("fetched %d of %d bytes in %d requests", fetched, len(img.Layers[0].Blob), registry.downloadsOf(img.Layers[0]))
	if fetched == 0 || fetched > fillerBytes/4 {
		t.Errorf("starting fetched %d bytes of the lower layer", fetched)
	}

	// The sandbox needs no record of the image, and reads on from the registry.
	resumeAfterEviction(t, d, sb, ref)
	got := sb.Run(t, envd.Shell(`echo $(cat /written) $(busybox tail -c 1048576 /filler | busybox wc -c)`)).OK(t)
	wantEqual(t, "after a resume", got, "kept 1048576")
	if registry.bytesOf(img.Layers[0]) < fetched+1<<20 {
		t.Error("the filler did not come from the registry")
	}

	must(t, filepath.WalkDir(filepath.Join(d.DataDir, "store"), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && !strings.HasSuffix(path, ".pack") {
			if data, _ := os.ReadFile(path); bytes.Contains(data, []byte(registryAccount.Password)) { // it may just have been collected
				t.Errorf("%s holds the password", path)
			}
		}
		return err
	}))
}
