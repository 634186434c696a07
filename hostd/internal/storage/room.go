package storage

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storage/capture"
	"github.com/warren-vm/warren/hostd/internal/storage/diskroom"
	"github.com/warren-vm/warren/hostd/internal/storage/layered"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// written is drives whose data can be moved to the store while they are in use. It implements diskroom.Source.
type written struct {
	drives []*layered.Volume
	// begin returns nil if nothing may be moved just now.
	begin func() *capture.Offload
	// lost is called if the host's disk has lost some of the data.
	lost func(error)
}

func (w *written) LocalBytes() (all, unfrozen int64) {
	for _, v := range w.drives {
		a, u := v.LocalBytes()
		all, unfrozen = all+a, unfrozen+u
	}
	return all, unfrozen
}

func (w *written) Move(ctx context.Context) (int64, error) {
	offload := w.begin()
	if offload == nil {
		return 0, nil
	}
	bytes, err := offload.Run(ctx)
	if errors.Is(err, capture.ErrLost) {
		w.lost(err)
	}
	return bytes, err
}

// govern comes before the drives' first write.
func (w *written) govern(g *diskroom.Governor, name string) *diskroom.Writer {
	writer := g.Add(name, w)
	for _, v := range w.drives {
		v.Gate = writer
	}
	return writer
}

// governDrives is called before the drives are served.
func (s *slot) governDrives(st *storage, drives []*layered.Volume) {
	w := &written{drives: drives, lost: s.dir.Fail}
	w.begin = func() *capture.Offload {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.closed || s.pin == nil || s.draft != nil && s.draft.sealed {
			return nil
		}
		return s.pin.BeginOffload(drives)
	}
	s.writer = w.govern(st.disk, s.name)
}

// newLargeStack is newStack for more data than the host's disk may have room for. The pin keeps what has been moved to
// the store meanwhile.
func newLargeStack(ctx context.Context, st *storage, pin *capture.Pin, bytes int64, fill func(context.Context, *layered.Volume) error) (*layered.Stack, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	return newStack(st.Pool(), bytes, func(v *layered.Volume) error {
		var mu sync.Mutex
		filled := false
		w := &written{drives: []*layered.Volume{v}, lost: fail}
		w.begin = func() *capture.Offload {
			mu.Lock()
			defer mu.Unlock()
			if filled {
				return nil
			}
			return pin.BeginOffload(w.drives)
		}
		defer w.govern(st.disk, "import").Close()
		err := fill(ctx, v)
		mu.Lock()
		defer mu.Unlock()
		filled = true
		return cmp.Or(context.Cause(ctx), err)
	})
}

func (st *storage) governDisk(s *server) (err error) {
	st.disk, err = diskroom.Open(diskroom.Config{
		Dir: s.dir, HoldsStore: sameFileSystem(s.dir, st.cfg.Store),
		Cache: st.cache, Library: st.Library(), Pool: st.Pool(), Changed: s.changed, Logger: s.cfg.Logger,
	})
	return err
}

// sameFileSystem is false if either is not a path that exists, as the address of a bucket is not.
func sameFileSystem(a, b string) bool {
	var statA, statB unix.Stat_t
	return unix.Stat(a, &statA) == nil && unix.Stat(b, &statB) == nil && statA.Dev == statB.Dev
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
