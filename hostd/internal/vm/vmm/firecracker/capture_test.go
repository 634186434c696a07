package firecracker

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/guestmem"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/tinyguest"
	"github.com/warren-vm/warren/internal/consecutive"
	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/internal/machine/kvm"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

func TestMain(m *testing.M) { os.Exit(testnet.Run(m.Run)) }

func newDriver(t *testing.T) *Driver {
	testnet.Require(t)
	if state := kvm.Probe(); state.Kind == kvm.Absent {
		t.Skipf("a tiny guest needs KVM or PVM: %s", state.Reason)
	}
	executable, jailer, err := assetdir.FindFirecracker(assetdir.Default)
	if err != nil {
		t.Skip(err)
	}
	return ensure.Value(New(t.Context(), executable, jailer))
}

// rig is a restored tiny guest of 16 MiB, with a record of what it has written.
type rig struct {
	*proof
	t       *testing.T
	random  *rand.Rand
	written []tinyguest.Pattern // by round
}

func newRig(t *testing.T, method Method) *rig {
	d := newDriver(t)
	if d.Method < method {
		t.Skip(d.slowCaptures)
	}
	d.Method = method
	r := &rig{proof: newProof(d, t.TempDir()), t: t, random: rand.New(rand.NewPCG(uint64(method), 1))}
	r.machine.MemoryMiB = 16
	t.Cleanup(func() { ensure.NoError(t, r.clear()) })
	ensure.NoError(t, r.boot(t.Context()))
	ensure.NoError(t, r.capture(t.Context()), r.restore(t.Context()))
	return r
}

func (r *rig) write() error {
	p := tinyguest.Pattern{First: tinyguest.FirstPage + r.random.IntN(500), Runs: 1 + r.random.IntN(200), RunPages: 1 + r.random.IntN(8), GapPages: r.random.IntN(8)}
	r.written = append(r.written, p)
	return r.guest.Write(r.t.Context(), p, len(r.written)-1)
}

// check restores the last capture, and has the guest check all that it has ever written.
func (r *rig) check() error {
	err := r.restore(r.t.Context())
	for round := 0; round < len(r.written) && err == nil; round++ {
		err = r.guest.Check(r.t.Context(), r.written[round], round)
	}
	return err
}

// counter is a sink that only counts.
type counter struct{ pages atomic.Int64 }

func (c *counter) Write(runs []guestmem.Run, _ []byte) error { return c.Zero(runs) }

func (c *counter) Zero(runs []guestmem.Run) error {
	c.pages.Add(int64(consecutive.Total(runs)))
	return nil
}

func forEachMethod(t *testing.T, test func(*testing.T, *rig)) {
	for _, method := range []Method{Diff, CopyFirst, CopyTracked} {
		t.Run(fmt.Sprint("method ", method), func(t *testing.T) { test(t, newRig(t, method)) })
	}
}

func TestCheckpointsAddUpWhileTheGuestWrites(t *testing.T) {
	forEachMethod(t, func(t *testing.T, r *rig) {
		ctx := t.Context()
		for range 8 {
			wrote := make(chan error)
			go func() { wrote <- errors.Join(r.write(), r.write(), r.write()) }()
			ensure.NoError(t, r.copyAhead(ctx), r.copyAhead(ctx), <-wrote, r.capture(ctx), r.vm.Resume(ctx))
		}
		ensure.NoError(t, r.check())
	})
}

func TestAFullCaptureMakesUpForOneThatWasLost(t *testing.T) {
	forEachMethod(t, func(t *testing.T, r *rig) {
		ctx, output := t.Context(), r.path(storageapi.MemoryOutFile)
		ensure.NoError(t, r.write(), r.copyAhead(ctx), r.capture(ctx), r.vm.Resume(ctx))
		kept := ensure.Value(os.ReadFile(output))
		ensure.NoError(t, r.write(), r.copyAhead(ctx), r.capture(ctx), r.vm.Resume(ctx), os.WriteFile(output, kept, 0))
		ensure.NoError(t, r.write(), r.vm.Pause(ctx), r.withOutput(func(out guestmem.Sink) error { return r.vm.Capture(ctx, true, out) }))
		ensure.NoError(t, r.check())
	})
}

func TestAnAdoptedVMIsCapturedWhole(t *testing.T) {
	forEachMethod(t, func(t *testing.T, r *rig) {
		ctx := t.Context()
		ensure.NoError(t, r.write(), r.copyAhead(ctx), r.capture(ctx), r.vm.Resume(ctx), r.write())
		r.vm.Close()
		// The next hostd need not have the method that started the VM.
		next := *r.driver
		next.Method = CopyTracked - r.driver.Method
		r.vm = ensure.Value(next.Adopt(ctx, r.jail, ensure.Value(vmm.FindProcess(r.jail.Dir)))).(*vm)
		r.guest.Console = r.vm.process.Console
		ensure.NoError(t, r.write(), r.copyAhead(ctx), r.write(), r.capture(ctx), r.check())
	})
}

func TestATrackedCheckpointCopiesOnlyWhatChangedSinceTheLast(t *testing.T) {
	r, ctx := newRig(t, CopyTracked), t.Context()
	for round, pages := range []int{3000, 10} {
		var ahead, stopped counter
		ensure.NoError(t, r.guest.Write(ctx, tinyguest.Pattern{First: tinyguest.FirstPage, Runs: 1, RunPages: pages}, round))
		ensure.NoError(t, ensure.ErrorOf(r.vm.CopyAhead(ctx, &ahead)), r.vm.Pause(ctx), r.vm.Capture(ctx, false, &stopped), r.vm.Resume(ctx))
		const own = 16 // of the guest's command and page tables
		if got := int(ahead.pages.Load()); got < pages || got > pages+own || stopped.pages.Load() > own {
			t.Errorf("of %d pages it copied %d ahead, and %d in the stop", pages, got, stopped.pages.Load())
		}
	}
}

func TestTheGuestNoticesAPageThatACaptureMissed(t *testing.T) {
	r := newRig(t, CopyFirst)
	ensure.NoError(t, r.write(), r.capture(t.Context()))
	ensure.NoError(t, r.withOutput(func(out guestmem.Sink) error { return out.Zero([]guestmem.Run{{First: r.written[0].First, Count: 1}}) }))
	ensure.Error(t, r.check(), tinyguest.ErrWrong, "")
}

func TestAFailureToSaveTheStateIsNotTakenForTheExpectedOne(t *testing.T) {
	r := newRig(t, CopyFirst)
	ensure.NoError(t, os.Mkdir(r.path(storageapi.StateOutFile), 0o700))
	ensure.Error(t, r.capture(t.Context()), nil, "save the device state")
}

func TestTheFastestMethodIsProvedOnAKernelThatHasIt(t *testing.T) {
	d := newDriver(t)
	if err := d.slowCaptures; d.Method == Diff || d.Method == CopyFirst && !strings.Contains(err.Error(), "needs Linux 6.7") {
		t.Error(err)
	}
}

func TestAnExecutableThatFailsTheProofTakesDiffs(t *testing.T) {
	stock := newDriver(t)
	// It stands for a release that fails in another way where the memory file cannot be opened.
	program := string(ensure.Value(os.ReadFile(stock.firecracker)))
	changed := filepath.Join(t.TempDir(), "firecracker")
	ensure.NoError(t, os.WriteFile(changed, []byte(strings.ReplaceAll(program, "memory backing file", "MEMORY BACKING FILE")), 0o755))
	d := ensure.Value(New(t.Context(), changed, stock.jailer))
	if ensure.Error(t, d.Traits().SlowCaptures, nil, "all captures take Firecracker's diff"); d.Method != Diff {
		t.Errorf("the method is %d", d.Method)
	}
}
