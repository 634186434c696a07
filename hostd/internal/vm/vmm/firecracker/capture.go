package firecracker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/guestmem"
	"github.com/warren-vm/warren/internal/consecutive"
	"github.com/warren-vm/warren/internal/jsonfile"
	"github.com/warren-vm/warren/internal/trace"
)

// Method is a way to capture a restored guest's memory. A guest that was booted always takes Diff, since
// nothing shows where Firecracker has its memory.
type Method int

// The methods, from the slowest.
const (
	// Diff has Firecracker write the pages in KVM's dirty log, one run at a time. It is the documented way.
	Diff Method = iota
	// CopyFirst has Firecracker save the device state alone, and copies the guest's private pages out of
	// its process. Those are the changes since the restore, so later captures take Diff.
	CopyFirst
	// CopyTracked is the same for every capture, with a guestmem.Tracker to tell what has changed.
	CopyTracked
)

const (
	// stallLimit is twice as long as Firecracker itself waits for a vCPU's thread.
	stallLimit = time.Minute
	// layoutFile, in a jail's directory, tells a later hostd the layout.
	layoutFile = "layout.json"
	// Copying ahead is repeated, up to maxPasses, while that halves what is left and leaves more than fewPages.
	maxPasses = 4
	fewPages  = 2048
)

// layout is how a guest's memory is captured, and where it is. It is noted before a restored guest runs,
// since Firecracker replaces parts of the mapping as the guest frees them.
type layout struct {
	Method Method
	Memory guestmem.Memory
}

// noteLayout records the layout, after a capture has been loaded.
func (v *vm) noteLayout() (err error) {
	if v.layout.Method = v.method; v.method == Diff {
		return nil
	}
	if v.layout.Memory, err = guestmem.FindWhole(v.process.PID, filepath.Join(v.jail.FilesDir, storageapi.MemoryFile)); err != nil {
		return fmt.Errorf("find the guest's memory: %w", err)
	}
	if v.method == CopyTracked {
		if err := v.withTracker(guestmem.Tracker.Start); err != nil {
			return err
		}
	}
	data, _ := json.Marshal(v.layout) // no field can fail
	return os.WriteFile(filepath.Join(v.jail.Dir, layoutFile), data, 0o600)
}

// recallLayout reads the layout of a VM that an earlier hostd started.
func (v *vm) recallLayout() error {
	v.captured = true // for all that is known
	if err := jsonfile.Read(filepath.Join(v.jail.Dir, layoutFile), &v.layout); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (v *vm) withTracker(f func(guestmem.Tracker) error) error {
	userfault, err := v.process.Userfault()
	if err != nil {
		return err
	}
	defer userfault.Close()
	return f(guestmem.Tracker{Memory: v.layout.Memory, Userfault: userfault})
}

// CopyAhead implements vmm.AheadCopier.
func (v *vm) CopyAhead(ctx context.Context, out guestmem.Sink) (stopped time.Duration, err error) {
	if v.layout.Method != CopyTracked {
		return 0, nil
	}
	err = v.withTracker(func(tracker guestmem.Tracker) error {
		for range maxPasses {
			changes, err := tracker.Mark()
			if err != nil {
				return err
			}
			// Firecracker finishes the drives' requests before it pauses.
			began := time.Now()
			if err := errors.Join(v.Pause(ctx), v.Resume(ctx)); err != nil {
				return err
			}
			stopped += time.Since(began)
			if err := v.save(ctx, changes, out); err != nil {
				return err
			}
			left, err := tracker.Changes()
			if pages := consecutive.Total(left.Written); err != nil || pages <= fewPages || 2*pages > consecutive.Total(changes.Written) {
				return err
			}
		}
		return nil
	})
	return stopped, err
}

func (v *vm) Capture(ctx context.Context, full bool, out guestmem.Sink) error {
	method, first := v.layout.Method, !v.captured
	v.captured = true
	if method == Diff || method == CopyFirst && !first && !full {
		// KVM's log has all changes since the last diff. It includes those that a copy has saved since, which is harmless.
		kind := models.SnapshotCreateParamsSnapshotTypeDiff
		if full {
			kind = models.SnapshotCreateParamsSnapshotTypeFull
		}
		return v.failed(ctx, "take a snapshot", v.createSnapshot(ctx, kind, jailPath(storageapi.MemoryOutFile)))
	}

	// Saving the devices' state can write to the guest's memory, so it comes first.
	if err := v.saveStateAlone(ctx); err != nil {
		return err
	}
	trace.Mark(ctx, "device_state")
	var changes guestmem.Changes
	var err error
	if method == CopyTracked {
		// These pages stay unmarked, and the next capture saves them again. Marking would lengthen the stop.
		err = v.withTracker(func(tracker guestmem.Tracker) (err error) {
			changes, err = tracker.Changes()
			return err
		})
	}
	if err == nil && (full || method == CopyFirst) {
		changes.Written, err = v.layout.Memory.Private()
	}
	if err != nil {
		return err
	}
	trace.Mark(ctx, "find_pages")
	return v.save(ctx, changes, out)
}

func (v *vm) save(ctx context.Context, changes guestmem.Changes, out guestmem.Sink) error {
	err := out.Zero(changes.Freed)
	if err == nil {
		err = v.layout.Memory.Copy(ctx, changes.Written, out, nil)
	}
	if err != nil {
		return fmt.Errorf("save the guest's memory: %w", err)
	}
	return nil
}

// saveStateAlone asks for a snapshot whose memory file is a directory. Firecracker writes and syncs the
// device state before it finds that out, and carries on. It does not promise that order; see prove.
func (v *vm) saveStateAlone(ctx context.Context) error {
	err := v.createSnapshot(ctx, models.SnapshotCreateParamsSnapshotTypeDiff, "/")
	if err == nil {
		return errors.New("the VMM took a directory for its memory file")
	}
	if text := err.Error(); strings.Contains(text, "memory backing file") && strings.Contains(text, "os error 21") { // EISDIR
		return nil
	}
	return v.failed(ctx, "save the device state", err)
}

func (v *vm) createSnapshot(ctx context.Context, kind, memoryPath string) error {
	defer v.process.EndIfStalled(stallLimit, "it took a snapshot")()
	return v.api.put(ctx, "/snapshot/create", models.SnapshotCreateParams{
		SnapshotType: kind, SnapshotPath: new(jailPath(storageapi.StateOutFile)), MemFilePath: &memoryPath,
	})
}
