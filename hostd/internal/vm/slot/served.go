package slot

import (
	"context"
	"path/filepath"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// ServedFiles implements Files with the storage server of the host whose data directory is Dir.
type ServedFiles struct {
	Dir    string
	Client rpc.Client
	// Block is the front end that slots ask for.
	Block storageapi.Block
}

// Add implements Files.
func (f ServedFiles) Add(ctx context.Context, slot string, uid int) error {
	_, err := storageapi.AddSlot.Call(ctx, f.Client, storageapi.AddSlotRequest{Slot: storageapi.Slot{Name: slot}, UID: uint32(uid), Block: f.Block})
	return err
}

// Attach implements Files.
func (f ServedFiles) Attach(ctx context.Context, req storageapi.AttachRequest) error {
	_, err := storageapi.Attach.Call(ctx, f.Client, req)
	if err == nil && req.BlankMemoryBytes == 0 {
		go f.readAhead(context.WithoutCancel(ctx), req.Slot) // ends with the slot at the latest
	}
	return err
}

// Remove implements Files.
func (f ServedFiles) Remove(ctx context.Context, slot string) error {
	_, err := storageapi.RemoveSlot.Call(ctx, f.Client, storageapi.Slot{Name: slot})
	return err
}

// Path implements Files.
func (f ServedFiles) Path(slot string) string {
	return filepath.Join(f.Dir, storageapi.MountName, slot)
}
