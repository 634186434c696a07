package slot

import (
	"context"
	"path/filepath"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Served implements Volumes with the volume server of the host whose data directory is Dir.
type Served struct {
	Dir    string
	Client rpc.Client
	// Block is the front end that slots ask for.
	Block storageapi.Block
}

// Add implements Volumes.
func (v Served) Add(ctx context.Context, slot string, uid int) error {
	_, err := storageapi.AddSlot.Call(ctx, v.Client, storageapi.AddSlotRequest{Slot: storageapi.Slot{Name: slot}, UID: uint32(uid), Block: v.Block})
	return err
}

// Attach implements Volumes.
func (v Served) Attach(ctx context.Context, req storageapi.AttachRequest) error {
	_, err := storageapi.Attach.Call(ctx, v.Client, req)
	if err == nil && req.BlankMemoryBytes == 0 {
		go v.readAhead(context.WithoutCancel(ctx), req.Slot) // ends with the slot at the latest
	}
	return err
}

// Remove implements Volumes.
func (v Served) Remove(ctx context.Context, slot string) error {
	_, err := storageapi.RemoveSlot.Call(ctx, v.Client, storageapi.Slot{Name: slot})
	return err
}

// Path implements Volumes.
func (v Served) Path(slot string) string { return filepath.Join(v.Dir, storageapi.MountName, slot) }
