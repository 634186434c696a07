package block

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
)

const scratchPrefix = "measure-"

// WithSlot calls f with a slot that has no VM, and with the path of its root drive.
func WithSlot(ctx context.Context, files slot.ServedFiles, req storageapi.AttachRequest, f func(s storageapi.Slot, drive string) error) (err error) {
	req.Name = scratchPrefix + strings.ToLower(rand.Text())
	defer func() { err = errors.Join(err, files.Remove(context.WithoutCancel(ctx), req.Name)) }()
	// The call must not be cancelled, or the server could create the slot after its removal.
	if err := files.Add(context.WithoutCancel(ctx), req.Name, 0); err != nil {
		return err
	}
	if err := files.Attach(ctx, req); err != nil {
		return err
	}
	return f(req.Slot, files.Path(req.Name)+"/"+storageapi.DriveFile(0))
}
