package layered

import (
	"context"
	"errors"
	"slices"
	"syscall"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
)

// Gate makes writes wait while the host's disk is short of room. Under a context that has ended, its methods either
// return at once or return that context's error.
type Gate interface {
	// Admit returns once so many bytes may be written.
	Admit(ctx context.Context, bytes int64) error
	// AwaitRoom is called when the file system has refused a write. It returns when another try may succeed.
	AwaitRoom(ctx context.Context) error
}

// changeWhenRoom is change, but waits at the file's Gate if it has one.
func (f *File) changeWhenRoom(ctx context.Context, p []byte, off, n int64) error {
	if f.Gate == nil {
		return f.change(ctx, p, off, n)
	}
	if p != nil {
		if err := f.Gate.Admit(ctx, n); err != nil {
			return err
		}
	}
	for {
		err := f.change(ctx, p, off, n)
		if !errors.Is(err, syscall.ENOSPC) && !errors.Is(err, syscall.EDQUOT) {
			return err
		}
		if err := f.Gate.AwaitRoom(ctx); err != nil {
			return err
		}
	}
}

// LocalBytes is the size of what has been written to the file and is not in the store. Of that, unfrozen is in heads.
func (f *File) LocalBytes() (all, unfrozen int64) {
	w := f.view.Load()
	if w == nil {
		return 0, 0
	}
	for _, head := range w.heads {
		unfrozen += head.DataBytes()
	}
	all = unfrozen
	for _, l := range w.stack.layers {
		if f.OwnsLocal(l) {
			all += int64(l.DataBlocks()) * layer.BlockBytes
		}
	}
	return all, unfrozen
}

// OwnsLocal reports whether a layer of the file's stack is not in the store, and is not one that it started with.
func (f *File) OwnsLocal(l *layer.Layer) bool {
	return !l.Stored() && !slices.Contains(f.inherited, l)
}

// localLayers returns those that are not in the store.
func (s *Stack) localLayers() (local []*layer.Layer) {
	for _, l := range s.layers {
		if !l.Stored() {
			local = append(local, l)
		}
	}
	return local
}

// SetMergeRoom bounds what the merges that begin from now on write together. One that would write more than its
// share is left for a later capture.
func (p *Pool) SetMergeRoom(bytes int64) { p.mergeBytes.Store(bytes / int64(parallelMerges)) }
