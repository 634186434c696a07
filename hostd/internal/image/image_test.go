package image

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"log"
	"log/slog"
	"net/http/httptest"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/image/registry"
	"github.com/warren-vm/warren/hostd/internal/storage"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testnet"
	"github.com/warren-vm/warren/testkit/testsize"
)

const cacheBytes = 256 << 20

// TestMain doubles as the storage server, which must be another process than the users of its mount.
func TestMain(m *testing.M) {
	if os.Getenv("IMAGE_TEST_SERVE") == "" {
		os.Exit(testnet.Run(m.Run))
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	if err := storage.Run(ctx, storage.Config{DataDir: os.Args[1]}); err != nil {
		log.Print(err)
	}
}

// rig is a converter with a real storage server and a registry.
type rig struct {
	*Converter
	t      *testing.T
	store  string
	host   string
	images *it.Memory
	empty  string
}

func newRig(t *testing.T) *rig {
	testnet.Require(t)
	dir := ensure.Value(os.MkdirTemp(testnet.Dir(), ""))
	r := &rig{t: t, store: t.TempDir(), images: new(it.Memory), empty: "empty"}
	server := exec.Command(ensure.Value(os.Executable()), dir)
	server.Env = append(os.Environ(), "IMAGE_TEST_SERVE=1")
	ensure.NoError(t, server.Start())
	t.Cleanup(func() { _, _ = server.Process.Signal(syscall.SIGTERM), server.Wait() })
	storage := storageapi.NewClient(dir)
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(10 * time.Millisecond) {
		_, err := storageapi.Configure.Call(t.Context(), storage, storageapi.Config{ClusterID: "cluster", Store: r.store, CacheBytes: cacheBytes})
		if err == nil {
			break
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
	origin := httptest.NewServer(r.images)
	t.Cleanup(origin.Close)
	r.host = origin.Listener.Addr().String()
	r.Converter = ensure.Value(Open(t.Context(), Options{Allowed: []registry.Allowed{ensure.Value(registry.ParseAllowed(r.host))}}, dir, storage, nil, slog.Default()))
	ensure.Value(r.Convert(t.Context(), hostrpc.ConvertRequest{Capture: r.empty, Converter: Version}))
	return r
}

func (r *rig) tryAdd(parent string, layer it.Layer) (capture string, diskMiB int, err error) {
	capture = strings.ToLower(rand.Text())
	r.images.Put("image:"+capture, it.Image{Layers: []it.Layer{layer}}.Manifest())
	src := hostrpc.LayerSource{ImageSource: hostrpc.ImageSource{Ref: r.host + "/image:" + capture}}
	src.Layer = ensure.Value(r.Resolve(r.t.Context(), hostrpc.ResolveRequest{ImageSource: src.ImageSource})).Layers[0]
	result, err := r.Convert(r.t.Context(), hostrpc.ConvertRequest{LayerSource: src, Capture: capture, Parent: parent, Converter: Version})
	ensure.Value(hostrpc.Forget.Call(r.t.Context(), r.storage, hostrpc.CaptureList{Captures: []string{capture}}))
	return capture, result.DiskMiB, err
}

// add converts a layer onto a parent.
func (r *rig) add(parent string, layer it.Layer) (capture string, diskMiB int) {
	r.t.Helper()
	capture, diskMiB, err := r.tryAdd(parent, layer)
	if err != nil {
		r.t.Fatal(err)
	}
	return capture, diskMiB
}

// wantDisk checks the file system, and the SHA-256 of files in it.
func (r *rig) wantDisk(capture string, sums map[string]string) {
	r.t.Helper()
	meta := ensure.Value(r.describe(r.t.Context(), capture))
	ensure.NoError(r.t, r.derive(r.t.Context(), capture, strings.ToLower(rand.Text()), &meta, func(drive string) error {
		if output, err := exec.Command("e2fsck", "-fn", drive).CombinedOutput(); err != nil || strings.Contains(string(output), "? no") {
			r.t.Errorf("e2fsck says:\n%s", output)
		}
		_, err := withMount(drive, func(root *os.File) error {
			for name, want := range sums {
				f, hash := ensure.Value(os.Open(fmt.Sprintf("/proc/self/fd/%d/%s", root.Fd(), name))), sha256.New()
				ensure.Value(io.Copy(hash, f))
				if f.Close(); fmt.Sprintf("%x", hash.Sum(nil)) != want {
					r.t.Errorf("%s has the wrong content", name)
				}
			}
			return nil
		})
		return err
	}))
}

func diskUse(dir string) (bytes int64) {
	_ = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			bytes += info.Sys().(*syscall.Stat_t).Blocks * 512
		}
		return nil
	})
	return bytes
}

func TestImagesOnOneBaseStoreItOnce(t *testing.T) {
	r := newRig(t)
	const baseBytes = 16 << 20
	layer, baseSum := it.Filler("base", baseBytes)
	base, _ := r.add(r.empty, layer)
	before := diskUse(r.store)
	for i := range 20 {
		layer, sum := it.Filler(fmt.Sprint("task", i), 4096)
		if top, _ := r.add(base, layer); i == 19 {
			r.wantDisk(top, map[string]string{"base": baseSum, "task19": sum})
		}
	}
	added := diskUse(r.store) - before
	t.Logf("the base takes %d KiB, and 20 images on it %d KiB more", before>>10, added>>10)
	if before < baseBytes || added > baseBytes/8 {
		t.Error("the base is not stored exactly once")
	}
}

// Each layer covers most of the one below, which is what compaction would merge.
func TestADeepImageKeepsEveryLayerBelowIt(t *testing.T) {
	r := newRig(t)
	top := r.empty
	for i := range 12 {
		top, _ = r.add(top, it.Plain(it.Tar(it.File("file", 0o644, fmt.Sprint(i)))))
	}
	if got := ensure.Value(hostrpc.Verify.Call(t.Context(), r.storage, hostrpc.CaptureList{Captures: []string{top}})); got.Layers != 1+12 || len(got.Problems) > 0 {
		t.Errorf("verify gives %+v", got)
	}
}

func TestTheDiskGrowsWithTheImage(t *testing.T) {
	r := newRig(t)
	// Few entries that imply many directories, so that the estimate is high and the work is not.
	entries := []it.Entry{it.File("file", 0o644, "content")}
	for i := range 300 {
		entries = append(entries, it.File(fmt.Sprint(i, strings.Repeat("/d", 2000), "/.wh.gone"), 0, ""))
	}
	top, diskMiB := r.add(r.empty, it.Gzip(it.Tar(entries...)))
	if diskMiB != 16<<10 {
		t.Errorf("the disk has %d MiB", diskMiB)
	}
	if stored := diskUse(r.store); stored > 4<<20 {
		t.Errorf("empty space takes %d bytes in the store", stored)
	}
	r.wantDisk(top, map[string]string{"file": fmt.Sprintf("%x", sha256.Sum256([]byte("content")))})
}

func TestOnlyAConvertedLayerIsEverMounted(t *testing.T) {
	r := newRig(t)
	ensure.Value(r.Configure(t.Context(), hostrpc.ConfigureImageRequest{Capture: "forguests", Parent: r.empty}))
	if _, _, err := r.tryAdd("forguests", it.Plain(it.Tar())); err == nil || !strings.Contains(err.Error(), "will not mount") {
		t.Errorf("got %v", err)
	}
}

func TestASmallCacheServesALargeImage(t *testing.T) {
	testsize.OnlyFull(t, "it converts 4.25 GiB")
	r := newRig(t)
	top, sums := r.empty, map[string]string{}
	for name, size := range map[string]int64{"large": 4<<30 + 4097, "small": 256 << 20} {
		var layer it.Layer
		layer, sums[name] = it.Filler(name, size)
		top, _ = r.add(top, layer)
	}
	r.wantDisk(top, sums)
	local := diskUse(filepath.Join(r.dataDir, "volumes"))
	t.Logf("the store has %d MiB, and the host's disk %d MiB", diskUse(r.store)>>20, local>>20)
	if local > cacheBytes+cacheBytes/8 {
		t.Error("the cache is larger than it may be")
	}
}
