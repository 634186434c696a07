package volumed

import (
	"context"

	"github.com/warren-vm/warren/hostd/internal/layer"
	"github.com/warren-vm/warren/hostd/internal/volume"
	"github.com/warren-vm/warren/hostd/internal/volumeapi"
	"github.com/warren-vm/warren/internal/rpc"
)

// writableDrive returns a volume to use without the slot's lock, so that no capture waits for a discard.
func (s *server) writableDrive(d volumeapi.Drive) (v *volume.Volume, err error) {
	err = s.withSlot(d.Name, func(slot *slot) error {
		if d.Index < 0 || d.Index >= len(slot.drives) || slot.drives[d.Index].readOnly {
			return rpc.Errorf(rpc.Invalid, "slot %s has no writable drive %d", d.Name, d.Index)
		}
		v = slot.drives[d.Index].Volume
		return nil
	})
	return v, err
}

func (s *server) markDrive(_ context.Context, _ *storage, d volumeapi.Drive) (volumeapi.Mark, error) {
	v, err := s.writableDrive(d)
	if err != nil {
		return volumeapi.Mark{}, err
	}
	return volumeapi.Mark{ID: v.Mark(), OwnBytes: v.OwnBytes()}, nil
}

func (s *server) discard(_ context.Context, _ *storage, req volumeapi.DiscardRequest) (volumeapi.Discarded, error) {
	v, err := s.writableDrive(req.Drive)
	if err != nil {
		return volumeapi.Discarded{}, err
	}
	free := make([]layer.Span, len(req.Free))
	for i, run := range req.Free {
		free[i] = layer.Span{Block: run[0], Count: run[1]}
	}
	blocks, err := v.Discard(req.Mark, free)
	return volumeapi.Discarded{Bytes: blocks * layer.BlockBytes}, err
}
