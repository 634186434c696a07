package emulation

import (
	"encoding/binary"
	"fmt"
	"math"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

func rdtsc() uint64

func cpuid(leaf uint32) (b, c, d uint32)

// hypervisor returns the signature of what runs this machine, or "" on bare metal.
func hypervisor() string {
	const hypervisorPresent = 1 << 31
	if _, c, _ := cpuid(1); c&hypervisorPresent == 0 {
		return ""
	}
	b, c, d := cpuid(0x40000000)
	le := binary.LittleEndian
	return string(le.AppendUint32(le.AppendUint32(le.AppendUint32(nil, b), c), d))
}

// tscKHz is the rate of this machine's counter, which the emulator hands to its guests unscaled.
// It is measured because the kernel does not publish it: /proc/cpuinfo has the cores' current speed.
var tscKHz = sync.OnceValues(measureKHz)

func measureKHz() (uint64, error) {
	first, err := readClocks()
	if err != nil {
		return 0, err
	}
	time.Sleep(50 * time.Millisecond)
	last, err := readClocks()
	if err != nil {
		return 0, err
	}
	khz := math.Round(float64(last.ticks-first.ticks) / float64(last.nanos-first.nanos) * 1e6)
	if khz < 100e3 || khz > 20e6 {
		return 0, fmt.Errorf("a rate of %.0f kHz is not plausible", khz)
	}
	return uint64(khz), nil
}

// reading is one instant on two clocks.
type reading struct {
	ticks uint64
	nanos int64
}

// readClocks reads the system's clock between two readings of the counter. It keeps the closest
// pair of many, so being preempted on a busy machine costs no accuracy.
func readClocks() (reading, error) {
	var best reading
	narrowest := uint64(math.MaxUint64)
	for range 200 {
		var now unix.Timespec
		before := rdtsc()
		err := unix.ClockGettime(unix.CLOCK_MONOTONIC_RAW, &now)
		width := rdtsc() - before
		if err != nil {
			return reading{}, fmt.Errorf("read the monotonic clock: %w", err)
		}
		if width < narrowest {
			best, narrowest = reading{ticks: before + width/2, nanos: now.Nano()}, width
		}
	}
	return best, nil
}
