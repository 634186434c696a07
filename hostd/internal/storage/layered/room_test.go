package layered

import (
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestLocalBytesAreTheVolumesOwnUntilTheyAreStored(t *testing.T) {
	r := newRig(t)
	v := r.blank(100 * block)
	defer v.Close()
	want := func(v *Volume, blocks, unfrozenBlocks int64) {
		t.Helper()
		if all, unfrozen := v.LocalBytes(); all != blocks*block || unfrozen != unfrozenBlocks*block {
			t.Errorf("%d blocks are local and %d unfrozen, want %d and %d", all/block, unfrozen/block, blocks, unfrozenBlocks)
		}
	}
	ensure.NoError(t, v.WriteAt(t.Context(), noise(1, 40*block), 0), v.WriteAt(t.Context(), noise(2, 40*block), 30*block))
	ensure.NoError(t, v.Zero(t.Context(), 60*block, 20*block))
	want(v, 60, 60)
	stack := r.commit(v, false)
	want(v, 60, 0)
	child := r.pool.NewVolume(stack, v.Size())
	defer child.Close()
	want(child, 0, 0)
	r.upload(stack)
	want(v, 0, 0)
}

func TestAMergeWaitsForACaptureAtWhichTheDiskHasRoom(t *testing.T) {
	r := newRig(t)
	v := r.blank(100 * block)
	defer v.Close()
	grow := func(first int) {
		for i := range 2 * minWorn {
			ensure.NoError(t, v.WriteAt(t.Context(), noise(1, block), int64(first+i)*block))
			r.commit(v, false)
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
