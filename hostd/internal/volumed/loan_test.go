package volumed

import (
	"os"
	"slices"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/layer"
	"github.com/warren-vm/warren/hostd/internal/volumeapi"
	"github.com/warren-vm/warren/internal/harness/ensure"
	"github.com/warren-vm/warren/internal/rpc"
)

func (v *vm) borrow() *layer.Loan {
	v.t.Helper()
	lent := call(v.host, volumeapi.BeginCapture, volumeapi.BeginCaptureRequest{Slot: v.slot, Borrow: true}).Loan
	loan := ensure.Value(layer.OpenLoan(lent.Path, lent.Bytes))
	v.t.Cleanup(func() { _ = loan.Close() })
	return loan
}

func TestLentMemoryIsCapturedAsItsLastWritesLeftIt(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	v := h.restore(h.template())
	loan := v.borrow()
	// Data and zeros cover each other, and the template's own data.
	for i := range 40 {
		p := noise(uint64(i), 4096*(1+v.rand.IntN(32)))
		if i%3 == 2 {
			clear(p)
		}
		off := 4096 * v.rand.IntN((len(v.now.memory)-len(p))/4096+1)
		ensure.Value(loan.WriteAt(p, int64(off)))
		copy(v.now.memory[off:], p)
	}
	for _, off := range []int64{-4096, 512, int64(len(v.now.memory))} {
		ensure.Error(t, ensure.ErrorOf(loan.WriteAt(noise(1, 4096), off)), nil, "not whole blocks of the volume")
	}
	if _, err := os.Stat(v.path(volumeapi.MemoryOutFile)); !os.IsNotExist(err) {
		t.Errorf("there is a second way to write the memory: %v", err)
	}
	v.now.state = noise(1, 1000)
	ensure.Value(v.open(volumeapi.StateOutFile, os.O_WRONLY).Write(v.now.state))

	call(h, volumeapi.ReturnMemory, volumeapi.ReturnMemoryRequest{Slot: v.slot, Receipt: loan.Receipt()})
	call(h, volumeapi.Seal, v.slot)
	c := &snapshot{id: newID(), disk: v.now.disk, memory: slices.Clone(v.now.memory), state: v.now.state}
	ensure.NoError(t, v.commit(c))
	h.wantCapture(c)
	h.waitDurable(c)
	h.restartCold()
	h.wantCapture(c)
}

func TestLentMemoryMustBeReturnedWithItsOwnReceipt(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	v := h.restore(h.template())
	abandoned := v.borrow()
	ensure.Value(abandoned.WriteAt(noise(1, 4096), 0))
	v.borrow()
	fails(h, volumeapi.Seal, v.slot, rpc.Conflict, "not been returned")
	stale := volumeapi.ReturnMemoryRequest{Slot: v.slot, Receipt: abandoned.Receipt()}
	fails(h, volumeapi.ReturnMemory, stale, rpc.Invalid, "receipt")
	if !v.begin() {
		t.Error("the capture after an abandoned loan is not full")
	}
	fails(h, volumeapi.ReturnMemory, stale, rpc.Conflict, "lent no memory")
	v.remove()
	h.wantEmpty()
}
