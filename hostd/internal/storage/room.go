package storage

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"sync"

	"github.com/warren-vm/warren/hostd/internal/storage/capture"
	"github.com/warren-vm/warren/hostd/internal/storage/diskroom"
	"github.com/warren-vm/warren/hostd/internal/storage/layered"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// movableDrives are drives whose data can be moved to the store while they are in use. It implements diskroom.Source.
type movableDrives struct {
	drives []*layered.File
	// begin starts a move. It returns nil if nothing may be moved just now.
	begin func() *capture.Offload
	// lost is called if the host's disk has lost some of the data.
	lost func(error)
}

func (d *movableDrives) LocalBytes() (all, unfrozen int64) {
	for _, f := range d.drives {
		a, u := f.LocalBytes()
		all, unfrozen = all+a, unfrozen+u
	}
	return all, unfrozen
}

func (d *movableDrives) Move(ctx context.Context) (int64, error) {
	offload := d.begin()
	if offload == nil {
		return 0, nil
	}
	bytes, err := offload.Run(ctx)
	if errors.Is(err, capture.ErrLost) {
		d.lost(err)
	}
	return bytes, err
}

// govern puts the drives' writes under the governor. Call it before the first write.
func (d *movableDrives) govern(g *diskroom.Governor, name string) *diskroom.Writer {
	writer := g.Add(name, d)
	for _, f := range d.drives {
		f.Gate = writer
	}
	return writer
}

// governDrives puts the slot's writes under the disk's governor. Call it before the drives are served.
func (s *slot) governDrives(st *storage, drives []*layered.File) {
	d := &movableDrives{drives: drives, lost: s.dir.Fail}
	d.begin = func() *capture.Offload {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.closed || s.pin == nil || s.draft != nil && s.draft.sealed {
			return nil
		}
		return s.pin.BeginOffload(drives)
	}
	s.writer = d.govern(st.disk, s.name)
}

// newLargeStack is newStack for more data than the host's disk may have room for. The pin keeps what has been moved to
// the store meanwhile.
func newLargeStack(ctx context.Context, st *storage, pin *capture.Pin, bytes int64, fill func(context.Context, *layered.File) error) (*layered.Stack, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	return newStack(st.Pool(), bytes, func(f *layered.File) error {
		var mu sync.Mutex
		filled := false
		d := &movableDrives{drives: []*layered.File{f}, lost: fail}
		d.begin = func() *capture.Offload {
			mu.Lock()
			defer mu.Unlock()
			if filled {
				return nil
			}
			return pin.BeginOffload(d.drives)
		}
		defer d.govern(st.disk, "import").Close()
		err := fill(ctx, f)
		mu.Lock()
		defer mu.Unlock()
		filled = true
		return cmp.Or(context.Cause(ctx), err)
	})
}

func (st *storage) governDisk(s *server) (err error) {
	st.disk, err = diskroom.Open(diskroom.Config{
		Dir: s.dir, HoldsStore: st.sharesDisk,
		Cache: st.cache, Library: st.Library(), Pool: st.Pool(), Changed: s.changed, Logger: s.cfg.Logger,
	})
	return err
}

func (s *server) roomRoutes(mux *http.ServeMux) {
	query(s, mux, storageapi.AskRoom, func(ctx context.Context, st *storage, _ rpc.Empty) (storageapi.Room, error) {
		bytes, err := st.disk.AskRoom(ctx)
		return storageapi.Room{Bytes: bytes}, err
	})
	command(s, mux, storageapi.ReserveRoom, func(ctx context.Context, _ *storage, req storageapi.ReserveRequest) error {
		if req.Bytes < 0 || req.Bytes > layered.MaxBytes {
			return rpc.Errorf(rpc.Invalid, "a reservation is %d bytes, and must be from 0 to 1 TiB", req.Bytes)
		}
		var writer *diskroom.Writer
		err := s.withSlot(req.Name, func(slot *slot) error {
			if writer = slot.writer; writer == nil {
				return rpc.Errorf(rpc.Conflict, "slot %s is not attached", slot.name)
			}
			return nil
		})
		if err != nil {
			return err
		}
		return writer.Reserve(ctx, req.Bytes)
	})
}
