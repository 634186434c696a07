package vmm_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

// full is testsize.Pick, except that the lab keeps the full size: its guests meet the same traps.
func full(small, large int) int {
	if testsize.Asked() {
		return large
	}
	return small
}

// Without the TSC options, about half of all emulated boots hang in clock calibration.
func TestColdBootsInARow(t *testing.T) {
	r := newRig(t)
	seen := map[string]bool{}
	for range full(2, 20) {
		vm := r.boot(t, template, machine)
		id := sh(t, vm, "cat /proc/sys/kernel/random/boot_id")
		if seen[id] {
			t.Fatalf("boot ID %s again", id)
		}
		seen[id] = true
		vm.Destroy()
	}
	t.Logf("%d boots", len(seen))
}

// storm opens and closes pipes under a sampling CPU-clock event, whose timer interrupts the slab
// allocator's cmpxchg16b. It prints the pipes made and the timer interrupts taken.
const storm = `
import ctypes, os, struct, sys, time
hz, seconds = map(int, sys.argv[1:])
open("/proc/sys/kernel/perf_cpu_time_max_percent", "w").write("0")
def interrupts():
    return sum(int(line.split()[1]) for line in open("/proc/interrupts") if "LOC:" in line)
# perf_event_attr: a software event, the CPU clock, with a period in nanoseconds.
attr = ctypes.create_string_buffer(struct.pack("IIQQ", 1, 128, 0, 10**9 // hz), 128)
libc = ctypes.CDLL(None, use_errno=True)
before, pipes = interrupts(), 0
if libc.syscall(298, attr, 0, -1, -1, 0) < 0:
    raise OSError(ctypes.get_errno(), "perf_event_open")
end = time.monotonic() + seconds
while time.monotonic() < end:
    for fd in os.pipe():
        os.close(fd)
    pipes += 1
print(pipes, interrupts() - before)
`

// Without clearcpuid=cx16, most emulated guests die within 20 seconds of this.
func TestGuestSurvivesAStormOfTimerInterrupts(t *testing.T) {
	vm := newRig(t).restore(t, template)
	if err := vm.Envd().WriteFile(t.Context(), "root", "/storm.py", strings.NewReader(storm)); err != nil {
		t.Fatal(err)
	}
	hz, seconds := 30000, full(3, 120)
	if harness.Lab() {
		hz = 1500 // it can deliver about 5,000 a second, and then has time for nothing else
	}
	got := strings.Fields(sh(t, vm, fmt.Sprintf("python3 -S /storm.py %d %d", hz, seconds)))
	pipes, interrupts := must(strconv.Atoi(got[0]))(t), must(strconv.Atoi(got[1]))(t)
	t.Logf("%d pipes and %d timer interrupts in %d s", pipes, interrupts, seconds)
	if pipes == 0 || interrupts == 0 {
		t.Error("there was no storm")
	}
	if harness.VMM() == "qemu" || harness.Lab() {
		if flags := sh(t, vm, "grep -m1 ^flags /proc/cpuinfo"); strings.Contains(flags, " cx16") {
			t.Error("an emulated guest's kernel uses cmpxchg16b")
		}
	}
}
