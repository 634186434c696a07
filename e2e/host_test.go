package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

// awaitRunningVMs waits until the host reports that many VMs, warm ones included.
func awaitRunningVMs(t *testing.T, d *harness.Dev, want int) {
	t.Helper()
	harness.Eventually(t, func() error {
		hosts, err := d.Client.Hosts(harness.Context(t))
		if err == nil && (len(hosts) != 1 || hosts[0].Sandboxes != want) {
			return fmt.Errorf("want one host with %d VMs, got %+v", want, hosts)
		}
		return err
	})
}

// procNumber returns a field of the line that starts with key, in a file under /proc/PID.
func procNumber(pid int, file, key string, field int) int64 {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
	for line := range strings.Lines(string(data)) {
		if f := strings.Fields(line); len(f) > field && f[0] == key {
			n, _ := strconv.ParseInt(f[field], 10, 64)
			return n
		}
	}
	return 0
}

// guestPackets returns, for each VMM, how many packets its guest has sent.
func guestPackets(d *harness.Dev) map[int]int64 {
	packets := map[int]int64{}
	for _, p := range d.Processes() {
		if len(p.Cgroups) > 0 {
			packets[p.PID] = procNumber(p.PID, "net/dev", "tap0:", 2)
		}
	}
	return packets
}

// vmmOf finds a sandbox's VMM, as the one whose guest talks when the sandbox is asked to.
func vmmOf(t *testing.T, d *harness.Dev, sb *harness.Sandbox) harness.Process {
	t.Helper()
	calls := int64(50)
	if harness.Lab() {
		calls = 10 // each takes long, and only one sandbox is at work
	}
	before := guestPackets(d)
	for range calls {
		must(t, sb.Agent.Health(harness.Context(t)))
	}
	after := guestPackets(d)
	for _, p := range d.Processes() {
		if after[p.PID]-before[p.PID] >= calls {
			return p
		}
	}
	t.Fatalf("no VMM carries the traffic of %s: packets went from %v to %v", sb.ID, before, after)
	return harness.Process{}
}

// cgroupNumber reads a process's setting under its name in either version of cgroups.
func cgroupNumber(t *testing.T, p harness.Process, v1, v2 string) int64 {
	t.Helper()
	for _, dir := range p.Cgroups {
		for _, file := range []string{v1, v2} {
			if data, err := os.ReadFile(filepath.Join(dir, file)); err == nil {
				n, err := strconv.ParseInt(strings.Fields(string(data))[0], 10, 64)
				if err != nil {
					t.Fatalf("%s/%s is %q", dir, file, data)
				}
				return n
			}
		}
	}
	t.Fatalf("neither %s nor %s is in %v", v1, v2, p.Cgroups)
	return 0
}

func TestCPUAndMemoryLimitsAreInForce(t *testing.T) {
	const mib, core = 1 << 20, 100_000
	d := harness.Shared(t)
	sb := createServed(t, d)
	vmm := vmmOf(t, d, sb)
	if quota := cgroupNumber(t, vmm, "cpu.cfs_quota_us", "cpu.max"); quota < core || quota >= 2*core {
		t.Errorf("the VMM of a guest with one CPU has a quota of %d µs in %d", quota, core)
	}
	if limit := cgroupNumber(t, vmm, "memory.limit_in_bytes", "memory.max") / mib; limit < servedMemoryMiB || limit > servedMemoryMiB+512 {
		t.Errorf("the VMM of a guest with %d MiB may use %d MiB", servedMemoryMiB, limit)
	}
	if limit := cgroupNumber(t, vmm, "pids.max", "pids.max"); limit > 1000 {
		t.Errorf("the VMM may have %d threads", limit)
	}
	wantEqual(t, "the guest's CPUs", sb.Sh(t, "nproc"), "1")

	sb.Sh(t, "dd if=/dev/zero of=/dev/shm/fill bs=1M count=64")
	if used := cgroupNumber(t, vmm, "memory.usage_in_bytes", "memory.current") / mib; used < 64 {
		t.Errorf("the guest holds 64 MiB, and its cgroup is charged %d MiB", used)
	}
	// The guest runs out before the VMM does, so only the greedy command ends.
	if r := sb.Run(t, harness.Script("", "exec dd if=/dev/zero of=/dev/null bs=180M count=1")); r.Code == 0 {
		t.Errorf("the guest used more memory than it has: %+v", r)
	}
	wantEqual(t, "after running out of memory", sb.Sh(t, "echo alive"), "alive")
}

func TestChurnLeavesTheHostAtItsBaseline(t *testing.T) {
	d := harness.Shared(t)
	cycle := func() {
		sb := createServed(t, d)
		serverIdentity(t, sb)
		sb.Delete(t)
	}
	// From the first use on, the host keeps VMMs waiting and the daemons keep connections open.
	cycle()
	cycle()
	baseline := restingUsage(t, d)
	for range testsize.Pick(10, 100) {
		cycle()
	}
	awaitBaseline(t, d, baseline)
	t.Logf("baseline: %v", baseline)
}
