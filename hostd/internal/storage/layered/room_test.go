package layered

import (
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestLocalBytesAreTheFilesOwnUntilTheyAreStored(t *testing.T) {
	r := newRig(t)
	f := r.blank(100 * block)
	defer f.Close()
	want := func(f *File, blocks, unfrozenBlocks int64) {
		t.Helper()
		if all, unfrozen := f.LocalBytes(); all != blocks*block || unfrozen != unfrozenBlocks*block {
			t.Errorf("%d blocks are local and %d unfrozen, want %d and %d", all/block, unfrozen/block, blocks, unfrozenBlocks)
		}
	}
	ensure.NoError(t, f.WriteAt(t.Context(), noise(1, 40*block), 0), f.WriteAt(t.Context(), noise(2, 40*block), 30*block))
	ensure.NoError(t, f.Zero(t.Context(), 60*block, 20*block))
	want(f, 60, 60)
	stack := r.commit(f, false)
	want(f, 60, 0)
	child := r.pool.NewFile(stack, f.Size())
	defer child.Close()
	want(child, 0, 0)
	r.upload(stack)
	want(f, 0, 0)
}

func TestAMergeWaitsForACaptureAtWhichTheDiskHasRoom(t *testing.T) {
	r := newRig(t)
	f := r.blank(100 * block)
	defer f.Close()
	grow := func(first int) {
		for i := range 2 * minMostlyCovered {
			ensure.NoError(t, f.WriteAt(t.Context(), noise(1, block), int64(first+i)*block))
			r.commit(f, false)
		}
	}
	r.pool.SetMergeRoom(0)
	grow(0)
	if _, applied := r.pool.Merges(); applied > 0 {
		t.Error("layers were merged with no room")
	}
	r.pool.SetMergeRoom(MaxBytes)
	grow(50)
	if _, applied := r.pool.Merges(); applied == 0 {
		t.Error("no layers were merged")
	}
}
