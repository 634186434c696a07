package fleet

import (
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

var roomy = hostrpc.Report{CPUs: 64, MemoryMiB: 1 << 20, MemoryAvailableMiB: 1 << 20}

func place(t testing.TB, f *Fleet, need Need) *Spot {
	t.Helper()
	spot, err := f.Place(t.Context(), need)
	if err != nil {
		t.Fatal(err)
	}
	return spot
}

func fill(f *Fleet, n int, r hostrpc.Report) {
	for i := range n {
		f.Observe(fmt.Sprint("h", i), r)
	}
}

func TestPlacementLooksAtFewOfManyHostsAndStillFindsTheOne(t *testing.T) {
	f := newFleet(t)
	fill(f, 1000, roomy)
	looked, need := 0, anyHost
	need.CaptureFor = func(Status) (string, bool) { looked++; return "c", true }
	f.Observe("cached", hostrpc.Report{CPUs: 64, MemoryMiB: 8000, MemoryAvailableMiB: 8000, Waiting: []string{"c"}})
	if got := place(t, f, need).Host.ID; got != "cached" || looked > 2*sample {
		t.Errorf("chose %s after looking at %d hosts", got, looked)
	}
	if need.Near = "h500"; place(t, f, need).Host.ID != "h500" {
		t.Error("the host that the sandbox last ran on was not chosen")
	}

	f.Observe("gpu", hostrpc.Report{Labels: hostrpc.Labels{"gpu": "yes", "zone": "a"}})
	if need.Selector = (hostrpc.Labels{"gpu": "yes"}); place(t, f, need).Host.ID != "gpu" {
		t.Error("the one host with the label was not chosen")
	}
	need.Selector["zone"] = "b"
	if err := f.Check(need); !errors.Is(err, rpc.Unavailable) || !strings.Contains(err.Error(), "gpu=yes,zone=b") {
		t.Errorf("with no matching host: %v", err)
	}

	fill(f, 1000, hostrpc.Report{MemoryMiB: 1000, MemoryAvailableMiB: 100})
	f.Remove("cached")
	f.Observe("h77", roomy)
	if spot := place(t, f, anyHost); spot.Host.ID != "h77" || spot.Crowded {
		t.Errorf("chose %s, and not the one host with memory", spot.Host.ID)
	}
}

func TestABurstCountsConfiguredMemoryUntilAReportGivesTheRealUse(t *testing.T) {
	f := newFleet(t)
	small := hostrpc.Report{CPUs: 64, MemoryMiB: 1100, MemoryAvailableMiB: 1100}
	fill(f, 2, small)
	need := anyHost
	need.Near = "h0"
	var got []string
	burst := func(n int) {
		for range n {
			spot := place(t, f, need)
			spot.Done(true)
			got = append(got, fmt.Sprint(spot.Host.ID, spot.Crowded))
		}
	}
	burst(5)
	small.MemoryAvailableMiB = 1000
	fill(f, 2, small)
	burst(1)
	if want := "h0false h0false h1false h1false h0true h0false"; strings.Join(got, " ") != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestSiblingsSpreadAndBusyHostsYieldThoughOneHasTheData(t *testing.T) {
	f := newFleet(t)
	fill(f, 3, roomy)
	f.Remember("h0", "c")
	need := anyHost
	need.Spread = map[string]int{"h1": 1}
	for range 5 {
		place(t, f, need).Done(true)
	}
	if want := map[string]int{"h0": 2, "h1": 2, "h2": 2}; !maps.Equal(need.Spread, want) {
		t.Errorf("got %v, want %v", need.Spread, want)
	}

	f = newFleet(t)
	fill(f, 2, roomy)
	busy := roomy
	busy.VMs, busy.Waiting = make([]hostrpc.VMStatus, busy.CPUs), []string{"c"}
	if f.Observe("h0", busy); place(t, f, anyHost).Host.ID != "h1" {
		t.Error("a host with a VM for each CPU was preferred to an idle one")
	}
}

func TestCordonedAndLateHostsAreTheLastResort(t *testing.T) {
	f := newFleet(t)
	fill(f, 2, roomy)
	need := anyHost
	need.Near, need.OrCordoned = "h0", true
	f.hosts["h0"].since = time.Now().Add(-lateAfter - time.Millisecond)
	if place(t, f, need).Host.ID != "h1" {
		t.Error("a host whose report is late was chosen")
	}
	f.Observe("h0", roomy)
	if f.SetCordoned("h0", true); place(t, f, need).Host.ID != "h1" {
		t.Error("a cordoned host was chosen")
	}
	if f.SetCordoned("h1", true); place(t, f, need).Host.ID != "h0" {
		t.Error("a cordoned host was no last resort")
	}
	if err := f.Check(anyHost); err == nil || !strings.Contains(err.Error(), "cordoned") {
		t.Errorf("with all hosts cordoned: %v", err)
	}
}

func BenchmarkPlaceAmong1000Hosts(b *testing.B) {
	f := New(func(string) *tls.Config { return &tls.Config{} })
	defer f.Close()
	for i := 0; b.Loop(); i++ {
		if i%20000 == 0 {
			fill(f, 1000, roomy)
		}
		place(b, f, anyHost).Done(true)
	}
}

func TestHostsThatWouldRefuseForMemoryOrDiskAreTheLastChoice(t *testing.T) {
	short, shortOfDisk, overcommitted := roomy, roomy, roomy
	short.MemoryShort, shortOfDisk.DiskShort = true, true
	overcommitted.CommittedMiB, overcommitted.MaxCommittedMiB = 1000, 1000+anyHost.MemoryMiB-1
	for _, report := range []hostrpc.Report{short, shortOfDisk, overcommitted} {
		f := newFleet(t)
		f.Observe("near", report)
		need := anyHost
		if need.Near = "near"; !place(t, f, need).Crowded {
			t.Errorf("a host has room with %+v", report)
		}
		if f.Observe("other", roomy); place(t, f, need).Host.ID != "other" {
			t.Errorf("a host was preferred with %+v", report)
		}
	}
}
