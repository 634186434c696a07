package fleet

import (
	"context"
	"crypto/tls"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

func newFleet(t *testing.T) *Fleet {
	f := New(func(string) *tls.Config { return &tls.Config{} })
	t.Cleanup(f.Close)
	return f
}

var anyHost = Need{MemoryMiB: 512, Captures: []string{"c"}, CaptureFor: func(Status) (string, bool) { return "c", true }}

func TestPlacementPrefersRoomThenCachedDataThenFreeMemory(t *testing.T) {
	f := newFleet(t)
	for id, free := range map[string]int{"full": 100, "cached": 1000, "large": 9000, "small": 2000} {
		f.Observe(id, hostrpc.Report{CPUs: 4, MemoryAvailableMiB: free})
	}
	f.Observe("faulty", hostrpc.Report{MemoryAvailableMiB: 9999, Fault: "no disk"})
	f.Remember("full", "c")
	f.Remember("cached", "c")
	wantOrder := func(want string) {
		t.Helper()
		hosts, err := f.Candidates(t.Context(), anyHost)
		var ids []string
		for _, h := range hosts {
			ids = append(ids, h.ID)
		}
		if got := strings.Join(ids, " "); got != want {
			t.Errorf("got %q (%v), want %q", got, err, want)
		}
	}
	wantOrder("cached large small full")
	place(t, f, anyHost).Done(true)
	wantOrder("large small cached full")
}

func TestAHostsFaultIsTheReasonUntilItMends(t *testing.T) {
	f := newFleet(t)
	f.Observe("h", hostrpc.Report{Fault: "the storage server is down"})
	if err := f.Check(anyHost); !errors.Is(err, rpc.Unavailable) || !strings.Contains(err.Error(), "storage server") {
		t.Errorf("got %v", err)
	}
	go f.Observe("h", hostrpc.Report{})
	if _, err := f.Candidates(t.Context(), anyHost); err != nil {
		t.Error(err)
	}
}

func TestNothingWaitsForAHostThatIsLongGone(t *testing.T) {
	f := newFleet(t)
	f.Status("h")
	f.hosts["h"].since = time.Now().Add(-2 * goneAfter)
	if _, hope, err := f.find(&anyHost); hope || !errors.Is(err, rpc.Unavailable) {
		t.Errorf("placement gives %v, and would wait: %v", err, hope)
	}
	if _, err := Call(t.Context(), f, "h", hostrpc.Stop, hostrpc.VM{}); !errors.Is(err, ErrHostDown) || Broken(err) {
		t.Errorf("a call gives %v", err)
	}
}

func TestTheQueueOfStartsIsBounded(t *testing.T) {
	f := newFleet(t)
	f.Observe("h", hostrpc.Report{CPUs: 1})
	ctx, cancel := context.WithCancel(t.Context())
	const surplus = 5
	results := make(chan error, MaxQueuedStarts+surplus)
	var wg sync.WaitGroup
	for range cap(results) {
		wg.Go(func() {
			spot, err := f.Place(ctx, anyHost)
			if err == nil {
				err = spot.Wait(ctx)
			}
			results <- err
		})
	}
	count := func(n int) (admitted, refused int) {
		for range n {
			if err := <-results; err == nil {
				admitted++
			} else if errors.Is(err, rpc.Busy) {
				refused++
			}
		}
		return admitted, refused
	}
	if admitted, refused := count(minStartSlots + surplus); admitted != minStartSlots || refused != surplus {
		t.Errorf("%d were admitted and %d refused at once", admitted, refused)
	}
	cancel()
	wg.Wait()
	if admitted, refused := count(len(results)); admitted != 0 || refused != MaxQueuedStarts-minStartSlots {
		t.Errorf("of those that waited, %d were admitted and %d refused", admitted, refused)
	}
}
