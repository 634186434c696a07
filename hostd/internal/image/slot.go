package image

import (
	"context"
	"crypto/rand"
	"errors"
	"path/filepath"
	"strings"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

const (
	slotPrefix = "image-"
	// unmountGrace is how long a conversion that was given up has to unmount its disk.
	unmountGrace = 10 * time.Second
)

func isOwnSlot(name string) bool { return strings.HasPrefix(name, slotPrefix) }

// derive commits what change makes of the parent's root drive, whose path it is given. It may
// also change meta, except for the disk's size. The result's layers are never compacted, since
// other images share them.
func (c *Converter) derive(ctx context.Context, parent, capture string, meta *diskMeta, change func(drive string) error) error {
	slot := storageapi.Slot{Name: slotPrefix + strings.ToLower(rand.Text())}
	defer c.removeSlot(ctx, slot)
	// The call must not be cancelled, or the server could create the slot after its removal.
	_, err := storageapi.AddSlot.Call(context.WithoutCancel(ctx), c.storage, storageapi.AddSlotRequest{Slot: slot})
	if err == nil {
		_, err = storageapi.Attach.Call(ctx, c.storage, storageapi.AttachRequest{Slot: slot, Capture: parent, DiskBytes: int64(meta.Machine.DiskMiB) << 20})
	}
	if err != nil {
		return storageError(err)
	}
	// Writes can wait for room without end, and the unmount with them. Removing the slot fails them.
	defer context.AfterFunc(ctx, func() { time.AfterFunc(unmountGrace, func() { c.removeSlot(ctx, slot) }) })()
	if err := change(filepath.Join(c.dataDir, storageapi.MountName, slot.Name, storageapi.DriveFile(0))); err != nil {
		return err
	}
	crashpoint.Reach("image-unpacked")
	_, err = storageapi.BeginCapture.Call(ctx, c.storage, storageapi.BeginCaptureRequest{Slot: slot, DiskOnly: true})
	if err == nil {
		_, err = storageapi.Seal.Call(ctx, c.storage, slot)
	}
	if err == nil {
		_, err = storageapi.Commit.Call(ctx, c.storage, storageapi.CommitRequest{Slot: slot, Capture: capture, Meta: meta.encode(), Shared: true})
	}
	return storageError(err)
}

func (c *Converter) removeSlot(ctx context.Context, slot storageapi.Slot) {
	if _, err := storageapi.RemoveSlot.Call(context.WithoutCancel(ctx), c.storage, slot); err != nil {
		c.logger.Warn("cannot remove the slot of a conversion", "slot", slot.Name, "error", err)
	}
}

// storageError replaces the storage server's error codes, which the control plane would take for faults of the image.
func storageError(err error) error {
	switch {
	case err == nil || errors.Is(err, rpc.Damaged):
		return err
	case errors.Is(err, rpc.Unavailable) || !errors.As(err, new(*rpc.Error)):
		return rpc.Errorf(rpc.Unavailable, "the host's storage server: %v", err)
	}
	return rpc.Errorf(rpc.Internal, "the host's storage server: %v", err)
}
