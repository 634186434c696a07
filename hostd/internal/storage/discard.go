package storage

import (
	"context"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/layered"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// writableDrive returns a drive for use without the slot's lock, so that no capture waits for a discard.
func (s *server) writableDrive(d storageapi.Drive) (f *layered.File, err error) {
	err = s.withSlot(d.Name, func(slot *slot) error {
		if d.Index < 0 || d.Index >= len(slot.drives) || slot.drives[d.Index].readOnly {
			return rpc.Errorf(rpc.Invalid, "slot %s has no writable drive %d", d.Name, d.Index)
		}
		f = slot.drives[d.Index].File
		return nil
	})
	return f, err
}

func (s *server) markDrive(_ context.Context, _ *storage, d storageapi.Drive) (storageapi.Mark, error) {
	f, err := s.writableDrive(d)
	if err != nil {
		return storageapi.Mark{}, err
	}
	return storageapi.Mark{ID: f.Mark(), OwnBytes: f.OwnBytes()}, nil
}

func (s *server) discard(_ context.Context, _ *storage, req storageapi.DiscardRequest) (storageapi.Discarded, error) {
	f, err := s.writableDrive(req.Drive)
	if err != nil {
		return storageapi.Discarded{}, err
	}
	free := make([]layer.Span, len(req.Free))
	for i, run := range req.Free {
		free[i] = layer.Span{Block: run[0], Count: run[1]}
	}
	blocks, err := f.Discard(req.Mark, free)
	return storageapi.Discarded{Bytes: blocks * layer.BlockBytes}, err
}
