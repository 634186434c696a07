package api

import (
	"cmp"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/leader/sizes"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// This file reads the sizes that requests ask for. A zero field of the result was not asked for.

func readSize(req client.CreateSandboxRequest) (hostrpc.Machine, error) {
	return hostrpc.Machine{CPUs: req.CPUCount, MemoryMiB: req.MemoryMB, DiskMiB: req.DiskMB}, cmp.Or(
		checkRange("cpu_count", cmp.Or(req.CPUCount, 1), 1, maxCPUs),
		checkRange("memory_mb", cmp.Or(req.MemoryMB, minMemoryMiB), minMemoryMiB, maxMemoryMiB),
		checkRange("disk_mb", cmp.Or(req.DiskMB, hostrpc.BaseDiskMiB), hostrpc.BaseDiskMiB, maxDiskMiB))
}

// e2bSize holds two of E2B's options, which are nil unless they were given.
type e2bSize struct{ cpus, memoryMiB *int }

// read checks the cpuCount and memoryMB of a create or a resume.
func (s e2bSize) read() (hostrpc.Machine, error) {
	return s.readAtLeast("cpuCount", "memoryMB", hostrpc.Machine{CPUs: 1, MemoryMiB: minMemoryMiB})
}

// readMax checks the maxCpuCount and maxMemoryMB of a build whose own size is given.
func (s e2bSize) readMax(own hostrpc.Machine) (hostrpc.Machine, error) {
	return s.readAtLeast("maxCpuCount", "maxMemoryMB", own)
}

func (s e2bSize) readAtLeast(cpusField, memoryField string, least hostrpc.Machine) (m hostrpc.Machine, err error) {
	if s.cpus != nil {
		m.CPUs, err = *s.cpus, checkRange(cpusField, *s.cpus, least.CPUs, maxCPUs)
	}
	if s.memoryMiB != nil {
		m.MemoryMiB, err = *s.memoryMiB, cmp.Or(err, checkRange(memoryField, *s.memoryMiB, least.MemoryMiB, maxMemoryMiB))
	}
	return m, err
}

// checkResume refuses to resume a sandbox at another size than it has. E2B's API ignores the size if the
// sandbox runs.
func (s e2bSize) checkResume(sb state.Sandbox) error {
	asked, err := s.read()
	if err == nil && !sb.Awake() && sizes.Differs(sb.Machine, asked) {
		return invalidf("sandbox %q has %d CPUs and %d MiB of memory, and cannot resume at another size: cpuCount and memoryMB are set when it is created",
			sb.ID, sb.Machine.CPUs, sb.Machine.MemoryMiB)
	}
	return err
}
