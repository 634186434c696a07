package microvm

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/crashpoint"
	"github.com/warren-vm/warren/internal/trace"
)

const (
	// captureTimeout bounds a capture, which can have to read the whole memory from the store. A driver ends
	// one that makes no progress much sooner.
	captureTimeout = 15 * time.Minute
	abortTimeout   = 5 * time.Second
)

// CaptureOptions says how to capture a VM.
type CaptureOptions struct {
	// DiskOnly flushes the guest's file systems and keeps no memory.
	DiskOnly bool
	// Shared says that many VMs will start from the capture, so its layers must stay as they are.
	Shared bool
	// Hurry starts the upload with the commit.
	Hurry bool
	// Size, if set, gets the capture's size, before Final is called.
	Size *hostrpc.CaptureSize
	// Final, if set, leaves the vCPUs stopped, and is called once the capture is committed. If it
	// fails, so does the capture.
	Final func() error
}

// Capture commits the VM's memory and drives, as of one instant, under the given ID. After an
// error the VM runs on or has ended.
func (v *VM) Capture(ctx context.Context, id string, o CaptureOptions) error {
	if o.DiskOnly {
		if err := v.Sync(ctx); err != nil {
			return err
		}
	} else if o.Shared && !v.host.NoAgents {
		v.hangUp(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, captureTimeout)
	defer cancel()
	return v.during(ctx, func(ctx context.Context) error {
		err := v.capture(ctx, id, o)
		if err != nil {
			v.AbortCapture(ctx)
		}
		return err
	})
}

// AbortCapture frees the room of a capture that was begun and not committed, even if ctx has ended. Should that fail,
// the next capture or the VM's end frees it.
func (v *VM) AbortCapture(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTimeout)
	defer cancel()
	_, _ = storageapi.AbortCapture.Call(ctx, v.host.Storage, storageapi.Slot{Name: v.slot.Name})
}

func (v *VM) capture(ctx context.Context, id string, o CaptureOptions) error {
	slot := storageapi.Slot{Name: v.slot.Name}
	begun, err := storageapi.BeginCapture.Call(ctx, v.host.Storage, storageapi.BeginCaptureRequest{Slot: slot, DiskOnly: o.DiskOnly, WantMemoryLayer: true})
	if err != nil {
		return fmt.Errorf("begin a capture: %w", err)
	}
	crashpoint.Reach("capture-begun")
	var pages pageOutput // nil for the disk alone
	if !o.DiskOnly {
		if pages, err = v.openPageOutput(begun.MemoryLayer); err != nil {
			return err
		}
		defer pages.Close()
	}
	trace.Mark(ctx, "begin")

	// Copying ahead shortens the stop and lengthens the whole, so it is for a guest that will run on.
	if driver, ok := v.slot.VM.(vmm.AheadCopier); ok && pages != nil && o.Final == nil && !begun.Full {
		stopped, err := driver.CopyAhead(ctx, pages)
		if err != nil {
			v.Resume(ctx)
			return err
		}
		trace.Include(ctx, "stop", stopped)
		trace.Mark(ctx, "copy_ahead")
	}
	release := v.holdVolumes(ctx)
	defer release()
	trace.Mark(ctx, "begin")

	err = v.stopAndSeal(ctx, begun, pages)
	trace.Mark(ctx, "seal")
	stopped := err == nil && o.Final != nil
	if !stopped {
		release() // the guest reads this once it runs
		v.Resume(ctx)
		trace.Mark(ctx, "continue")
	}
	if err != nil {
		return err
	}
	crashpoint.Reach("capture-sealed")

	commit := storageapi.CommitRequest{Slot: slot, Capture: id, Meta: v.Meta.Encode(), Shared: o.Shared, Hurry: o.Hurry}
	if writer, ok := pages.(*layer.Writer); ok {
		commit.BlockMap = writer.Finish()
	}
	size, err := storageapi.Commit.Call(ctx, v.host.Storage, commit)
	if o.Size != nil {
		*o.Size = size
	}
	trace.Mark(ctx, "volume_call")
	if err == nil && stopped {
		crashpoint.Reach("capture-committed")
		err = o.Final()
	}
	if err != nil {
		if stopped {
			v.Resume(ctx)
		}
		return fmt.Errorf("commit the capture: %w", err)
	}
	return nil
}

// stopAndSeal saves the memory and the device state unless pages is nil.
func (v *VM) stopAndSeal(ctx context.Context, begun storageapi.BeginCaptureReply, pages pageOutput) error {
	if err := v.slot.VM.Pause(ctx); err != nil {
		return err
	}
	trace.Mark(ctx, "stop")
	crashpoint.Reach("capture-stopped")
	if pages != nil {
		if err := v.slot.VM.Capture(ctx, begun.Full, pages); err != nil {
			return err
		}
	}
	trace.Mark(ctx, "vmm_capture")
	crashpoint.Reach("capture-written")
	if err := storageapi.Flush(v.slot.Jail.FilesDir, begun.Devices); err != nil {
		return err
	}
	if _, err := storageapi.Seal.Call(ctx, v.host.Storage, storageapi.Slot{Name: v.slot.Name}); err != nil {
		return fmt.Errorf("seal the drives and memory: %w", err)
	}
	return nil
}

// Resume restarts the vCPUs and the clock, even if ctx has ended. A VM that cannot run again is
// ended, so that it is not taken for a running one.
func (v *VM) Resume(ctx context.Context) {
	// Keep trying unless ctx is cancelled. That means that the VM or hostd is ending, and the next hostd resumes the VM.
	for !v.tryResume(ctx) && !errors.Is(ctx.Err(), context.Canceled) {
		v.host.Logger.Warn("a VMM cannot answer while it waits for a drive", "slot", v.slot.Name)
	}
}

// tryResume returns false if the VMM has not answered because it waits for a drive.
func (v *VM) tryResume(ctx context.Context) (done bool) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), agentTimeout)
	defer cancel()
	defer context.AfterFunc(v.life, cancel)()
	if err := v.slot.VM.Resume(ctx); err != nil {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) && v.process.WaitsForFile() {
			return false
		}
		v.process.Fail("the VM could not run again after a capture: " + err.Error())
		return true
	}
	if v.host.NoAgents {
		return true
	}
	if err := v.setClock(ctx); err != nil && v.life.Err() == nil {
		v.host.Logger.Warn("a guest's clock may be behind after a capture", "slot", v.slot.Name, "error", err)
	}
	return true
}
