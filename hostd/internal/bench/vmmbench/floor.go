package vmmbench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/bench/floor"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/firecracker"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/tinyguest"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/trace"
)

// floorSide is the side that has only jailed Firecracker, its diff snapshots, and files on a tmpfs. A capture is a
// directory with a state file and a diff, and with a whole memory file once it is prepared for a restore.
type floorSide struct {
	maker  *slot.Maker
	driver *serialDriver
	kernel vmm.Kernel

	slot    *slot.Slot // or nil
	last    string     // the capture that the VM's next diff goes on top of; empty after a boot
	parents map[string]string
}

func openFloor(maker *slot.Maker, driver firecracker.Driver, kernel vmm.Kernel) (*floorSide, error) {
	if err := os.Mkdir(maker.Dir, 0o700); err != nil {
		return nil, err
	}
	dir := floor.Dir(maker.Dir)
	if err := dir.MountTmpfs(); err != nil {
		return nil, err
	}
	driver.Method = firecracker.Diff
	f := &floorSide{maker: maker, driver: &serialDriver{Driver: &driver}, kernel: kernel, parents: map[string]string{}}
	maker.Driver, maker.Files = f.driver, emptyDrives{dir}
	return f, nil
}

func (f *floorSide) close() error { return unix.Unmount(f.maker.Dir, unix.MNT_DETACH) }

// path names a file of a slot or of a capture.
func (f *floorSide) path(name, file string) string { return filepath.Join(f.maker.Dir, name, file) }

func (f *floorSide) boot(ctx context.Context, m hostrpc.Machine) (_ *guest, err error) {
	if f.slot, err = f.maker.Make(ctx); err != nil {
		return nil, err
	}
	f.last = ""
	return f.driver.connect(f.slot.Name, tinyguest.Guest{}), f.slot.VM.Boot(ctx, m, f.kernel)
}

// prepare leaves a VMM waiting, with a memory file that has all the diffs.
func (f *floorSide) prepare(ctx context.Context, from saved) (err error) {
	if f.slot, err = f.maker.Make(ctx); err != nil {
		return err
	}
	f.last = from.name
	memory := f.path(from.name, storageapi.MemoryFile)
	if _, err := os.Stat(memory); err != nil {
		if err := f.merge(from.name, memory); err != nil {
			return err
		}
	}
	state := f.path(from.name, storageapi.StateOutFile)
	return errors.Join(os.Link(memory, f.path(f.slot.Name, storageapi.MemoryFile)),
		os.Link(state, f.path(f.slot.Name, storageapi.StateFile)), os.Chmod(state, 0o644))
}

// merge writes a capture's diff to a file, after those of its ancestors.
func (f *floorSide) merge(name, to string) error {
	if parent := f.parents[name]; parent != "" {
		if err := f.merge(parent, to); err != nil {
			return err
		}
	}
	return floor.CopySparse(f.path(name, storageapi.MemoryOutFile), to, false)
}

func (f *floorSide) restore(ctx context.Context, from saved) (*guest, error) {
	defer trace.Mark(ctx, "load")
	return f.driver.connect(f.slot.Name, from.guest), f.slot.VM.Restore(ctx)
}

func (f *floorSide) capture(ctx context.Context, kind captureKind) (name string, stopped time.Duration, err error) {
	began := time.Now()
	if err := f.slot.VM.Pause(ctx); err != nil {
		return "", 0, err
	}
	if err = f.slot.VM.Capture(ctx, false, nil); err == nil && kind == checkpoint {
		err = f.slot.VM.Resume(ctx)
	}
	stopped, name = time.Since(began), fmt.Sprint("capture-", len(f.parents))
	f.parents[name], f.last = f.last, name
	return name, stopped, err
}

// finish moves the last snapshot's files out of the slot.
func (f *floorSide) finish(context.Context) error {
	err := os.Mkdir(f.path(f.last, ""), 0o700)
	for _, file := range []string{storageapi.MemoryOutFile, storageapi.StateOutFile} {
		err = errors.Join(err, os.Rename(f.path(f.slot.Name, file), f.path(f.last, file)))
	}
	return err
}

func (f *floorSide) destroy() error {
	if f.slot != nil {
		f.maker.Destroy(f.slot)
		f.slot = nil
	}
	return nil
}

func (f *floorSide) discard(_ context.Context, names []string) (err error) {
	for _, name := range names {
		err = errors.Join(err, os.RemoveAll(f.path(name, "")))
	}
	return err
}

// emptyDrives implements slot.Files with a directory for each slot, which has only empty drives.
type emptyDrives struct{ floor.Dir }

func (v emptyDrives) Add(ctx context.Context, slot string, uid int) error {
	err := v.Dir.Add(ctx, slot, uid)
	for i := range storageapi.Drives {
		drive := filepath.Join(v.Path(slot), storageapi.DriveFile(i))
		err = errors.Join(err, os.WriteFile(drive, make([]byte, 4096), 0o600), os.Chown(drive, uid, uid))
	}
	return err
}

func (emptyDrives) Attach(context.Context, storageapi.AttachRequest) error {
	return errors.ErrUnsupported
}
