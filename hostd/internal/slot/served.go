package slot

import (
	"context"
	"path/filepath"

	"github.com/warren-vm/warren/hostd/internal/volumeapi"
	"github.com/warren-vm/warren/internal/rpc"
)

// Served implements Volumes with the volume server of the host whose data directory is Dir.
type Served struct {
	Dir    string
	Client rpc.Client
	// Block is the front end that slots ask for.
	Block volumeapi.Block
}

// Add implements Volumes.
func (v Served) Add(ctx context.Context, slot string, uid int) error {
	_, err := volumeapi.AddSlot.Call(ctx, v.Client, volumeapi.AddSlotRequest{Slot: volumeapi.Slot{Name: slot}, UID: uint32(uid), Block: v.Block})
	return err
}

// Attach implements Volumes.
func (v Served) Attach(ctx context.Context, req volumeapi.AttachRequest) error {
	_, err := volumeapi.Attach.Call(ctx, v.Client, req)
	if err == nil && req.BlankMemoryBytes == 0 {
		go v.readAhead(context.WithoutCancel(ctx), req.Slot) // ends with the slot at the latest
	}
	return err
}

// Remove implements Volumes.
func (v Served) Remove(ctx context.Context, slot string) error {
	_, err := volumeapi.RemoveSlot.Call(ctx, v.Client, volumeapi.Slot{Name: slot})
	return err
}

// Path implements Volumes.
func (v Served) Path(slot string) string { return filepath.Join(v.Dir, volumeapi.MountName, slot) }
