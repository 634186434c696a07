package emulation

import (
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/warren-vm/warren/testkit/testsize"
)

func TestKernelArgsGiveARateThatKeepsTime(t *testing.T) {
	args, err := KernelArgs()
	if err != nil {
		t.Fatal(err)
	}
	var khz float64
	if _, err := fmt.Sscanf(args, "clearcpuid=cx16 tsc=reliable tsc_early_khz=%f", &khz); err != nil {
		t.Fatalf("options %q: %v", args, err)
	}
	// However this test is scheduled, the counted interval lies between the inner and the outer one.
	outerStart := time.Now()
	first := rdtsc()
	innerStart := time.Now()
	time.Sleep(100 * time.Millisecond)
	inner := time.Since(innerStart).Seconds()
	last := rdtsc()
	outer := time.Since(outerStart).Seconds()
	counted := float64(last-first) / (khz * 1e3)
	if off := math.Max(inner-counted, counted-outer); off > inner/100 {
		t.Errorf("at %.0f kHz the counter shows %f s, want %f to %f s", khz, counted, inner, outer)
	}
}

func TestActiveInTheLab(t *testing.T) {
	if !testsize.Lab() {
		t.Skip("only the lab is known to be emulated")
	}
	if !Active() {
		t.Errorf("not active under hypervisor %q", hypervisor())
	}
}
