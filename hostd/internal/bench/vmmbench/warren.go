package vmmbench

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/warren-vm/warren/hostd/internal/daemon"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/block"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/tinyguest"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/trace"
)

const (
	// The guest has an empty disk, which it never uses.
	diskMiB     = 1
	diskCapture = "disk"
)

// runningPhases are those of a checkpoint in which the guest runs. Any other counts as stopped.
var runningPhases = []string{"begin", "copy_ahead", "freeze", "save", "volume_call"}

// warren is the side that runs VMs as hostd does.
type warren struct {
	driver  *serialDriver
	host    *microvm.Host
	server  *exec.Cmd
	stop    context.CancelFunc
	refills sync.WaitGroup

	vm   *microvm.VM // or nil
	last *microvm.VM
	// uploading is the last capture.
	uploading string
}

func openWarren(ctx context.Context, maker *slot.Maker, driver vmm.Driver, kernel vmm.Kernel, front storageapi.Block) (*warren, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	w := &warren{driver: &serialDriver{Driver: driver}, server: exec.Command(self, "volumes", "--data-dir", maker.Dir)}
	w.server.Stderr, w.server.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	allowHugePages()
	if err := w.server.Start(); err != nil {
		return nil, err
	}
	files := slot.ServedFiles{Dir: maker.Dir, Client: storageapi.NewClient(maker.Dir)}
	if err = configure(ctx, files); err == nil {
		files.Block, err = block.Choose(ctx, files, front, maker.Logger)
	}
	maker.Driver, maker.Files = w.driver, files
	pool := slot.NewPool(maker, daemon.DefaultSpareSlots, daemon.DefaultResumeSlots)
	w.host = &microvm.Host{Slots: pool, Class: driver.Class(), Kernel: kernel, Storage: files.Client, Logger: maker.Logger, NoAgents: true}
	if ctx, w.stop = context.WithCancel(ctx); err != nil {
		return nil, errors.Join(err, w.close())
	}
	w.refills.Go(func() { pool.Run(ctx) })
	return w, nil
}

// configure waits for the storage server, and gives it the guests' disk.
func configure(ctx context.Context, files slot.ServedFiles) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	config := storageapi.Config{ClusterID: "bench", Store: filepath.Join(files.Dir, "store"), CacheBytes: daemon.DefaultCacheBytes}
	for {
		_, err := storageapi.Configure.Call(ctx, files.Client, config)
		if err == nil {
			break
		} else if !await.Sleep(ctx, 20*time.Millisecond) {
			return fmt.Errorf("configure the storage server: %w", err)
		}
	}
	image := filepath.Join(files.Dir, "disk")
	if err := os.WriteFile(image, make([]byte, diskMiB<<20), 0o600); err != nil {
		return err
	}
	_, err := storageapi.Import.Call(ctx, files.Client, storageapi.ImportRequest{Capture: diskCapture, Path: image, Meta: microvm.Meta{}.Encode()})
	return err
}

func (w *warren) close() error {
	w.stop()
	w.refills.Wait()
	w.host.Slots.Close()
	return errors.Join(w.server.Process.Signal(syscall.SIGTERM), w.server.Wait())
}

func (w *warren) start(ctx context.Context, spec microvm.Spec, from tinyguest.Guest) (_ *guest, err error) {
	if w.vm, err = w.host.Start(ctx, spec); err != nil {
		return nil, err
	}
	return w.driver.connect(w.vm.Slot(), from), nil
}

func (w *warren) boot(ctx context.Context, m hostrpc.Machine) (*guest, error) {
	return w.start(ctx, microvm.Spec{Source: microvm.Source{Capture: diskCapture, Meta: microvm.Meta{Machine: m}}}, tinyguest.Guest{})
}

func (w *warren) prepare(_ context.Context, from saved) error {
	if from.kind == pause {
		w.last.ExpectResume(from.name)
	}
	w.host.Slots.Refill()
	return nil
}

func (w *warren) restore(ctx context.Context, from saved) (*guest, error) {
	source, err := microvm.Describe(ctx, w.host.Storage, from.name)
	if err != nil {
		return nil, err
	}
	trace.Mark(ctx, "describe")
	return w.start(ctx, microvm.Spec{Source: source, Shared: from.kind == template}, from.guest)
}

func (w *warren) capture(ctx context.Context, kind captureKind) (name string, stopped time.Duration, err error) {
	o := microvm.CaptureOptions{Shared: kind == template}
	if kind == pause {
		o.Final = func() error { return nil }
	}
	w.uploading = strings.ToLower(rand.Text())
	err = w.vm.Capture(ctx, w.uploading, o)
	_, phases := trace.Result(ctx)
	for _, p := range phases {
		if !slices.Contains(runningPhases, p.Name) {
			stopped += p.Elapsed
		}
	}
	return w.uploading, stopped, err
}

// finish waits for the upload, so that a restore reads from the cache, as most do. It also has the disk
// written, or the kernel would do that during some later step, on either side.
func (w *warren) finish(ctx context.Context) error {
	_, err := hostrpc.WaitDurable.Call(ctx, w.host.Storage, hostrpc.CaptureRef{Capture: w.uploading})
	syscall.Sync()
	return err
}

func (w *warren) destroy() error {
	if w.vm != nil {
		w.vm.Destroy()
		w.vm, w.last = nil, w.vm
	}
	return nil
}

func (w *warren) discard(ctx context.Context, names []string) error {
	_, err := hostrpc.Forget.Call(ctx, w.host.Storage, hostrpc.CaptureList{Captures: names})
	return err
}
