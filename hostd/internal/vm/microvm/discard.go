package microvm

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	discardTimeout = 30 * time.Second
	// maxFreeReply has room for agentapi.MaxFreeRuns as JSON.
	maxFreeReply = 32 * agentapi.MaxFreeRuns
)

// DiscardFreeBlocks takes the blocks of deleted files out of the writable drives, and so out of later
// captures. It may overlap anything, a capture too. A failure costs only space, and is logged.
func (v *VM) DiscardFreeBlocks(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, discardTimeout)
	defer cancel()
	defer context.AfterFunc(v.life, cancel)()
	guest := Control(v.transport)
	guest.MaxReplyBytes = maxFreeReply
	for i, d := range append([]hostrpc.Drive{{Path: "/"}}, v.Meta.Drives...) {
		if d.ReadOnly {
			continue
		}
		drive := storageapi.Drive{Slot: storageapi.Slot{Name: v.slot.Name}, Index: i}
		bytes, err := discardFree(ctx, v.host.Storage, guest, drive, d.Path)
		// An agent or a storage server that lacks the methods answers without an rpc.Error. A conflict
		// means that another call has taken over.
		if _, refused := errors.AsType[*rpc.Error](err); refused && !errors.Is(err, rpc.Conflict) && v.life.Err() == nil {
			v.host.Logger.Warn("cannot discard a drive's free blocks", "slot", v.slot.Name, "drive", i, "error", fmt.Sprintf("%.300s", err))
		} else if bytes > 0 || err != nil {
			v.host.Logger.Debug("discarded a drive's free blocks", "slot", v.slot.Name, "drive", i, "bytes", bytes, "error", err)
		}
	}
}

// discardFree returns how many bytes it has discarded. A guest that lies can harm only its own drive.
func discardFree(ctx context.Context, storage, guest rpc.Client, drive storageapi.Drive, path string) (bytes int64, _ error) {
	var done *agentapi.Discarded
	for req := (agentapi.FreeRequest{Drive: drive.Index, Path: path}); ; {
		mark, err := storageapi.MarkDrive.Call(ctx, storage, drive)
		if err != nil {
			return bytes, fmt.Errorf("mark the drive: %w", err)
		}
		var free agentapi.FreeBlocks
		if req.From > 0 || mark.OwnBytes >= agentapi.MinFreedBytes {
			if free, err = agentapi.ListFree.Call(ctx, guest, req); err != nil {
				free = agentapi.FreeBlocks{}
			}
		}
		// Even with no blocks, this ends the recording of writes.
		discarded, discardErr := storageapi.Discard.Call(ctx, storage, storageapi.DiscardRequest{Drive: drive, Mark: mark.ID, Free: free.Runs})
		if err != nil {
			return bytes, fmt.Errorf("the guest's agent: %w", err)
		} else if discardErr != nil {
			return bytes, discardErr
		}
		if bytes += discarded.Bytes; req.From == 0 {
			done = free.Done
		}
		if free.Next <= req.From {
			break
		}
		req.From = free.Next
	}
	if done == nil {
		return bytes, nil
	}
	_, err := agentapi.NoteDiscarded.Call(ctx, guest, *done)
	return bytes, err
}
