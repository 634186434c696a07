package bench

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/machine/emulation"
	"github.com/warren-vm/warren/internal/machine/quiet"
	"github.com/warren-vm/warren/internal/version"
)

// Environment says what a benchmark ran on.
type Environment struct {
	Warren        string `json:"warren"`
	VMM           string `json:"vmm"`
	VMMVersion    string `json:"vmm_version"`
	Accelerator   string `json:"accelerator"`
	Arch          string `json:"arch"`
	CPU           string `json:"cpu"`
	CPUCount      int    `json:"cpu_count"`
	MemoryMB      int    `json:"memory_mb"`
	Kernel        string `json:"kernel"`
	GuestCPUCount int    `json:"guest_cpu_count"`
	GuestMemoryMB int    `json:"guest_memory_mb"`
	// Emulated says that the machine itself is emulated, whatever its accelerator.
	Emulated bool `json:"emulated,omitempty"`
	// BusyStarts counts the times that the machine did not become quiet before a step.
	BusyStarts int `json:"busy_starts"`

	class client.HostClass
}

func (e Environment) underEmulation() bool {
	return e.Emulated || e.VMM != "" && e.Accelerator != "kvm" && e.Accelerator != "pvm"
}

func (e Environment) vmm() string {
	return fmt.Sprintf("%s %s (%s)", e.VMM, e.VMMVersion, e.Accelerator)
}

func (e Environment) hardware() string {
	return fmt.Sprintf("%d x %s, %d MiB", e.CPUCount, e.CPU, e.MemoryMB)
}

func (e Environment) String() string {
	if e.VMM == "" {
		return e.hardware()
	}
	return e.vmm() + " on " + e.hardware()
}

func describe(host client.Host, template client.Template) Environment {
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease") // a description can do without
	env := Environment{
		Warren: version.String(), VMM: host.Class.VMM, VMMVersion: host.Class.Version, Accelerator: host.Class.Accelerator,
		Arch: host.Class.Arch, CPU: host.Class.CPU, CPUCount: host.CPUCount, MemoryMB: host.MemoryMB,
		Kernel:        strings.TrimSpace(string(kernel)),
		GuestCPUCount: template.Effective.CPUCount, GuestMemoryMB: template.Effective.MemoryMB,
		Emulated: emulation.Active(), class: host.Class,
	}
	// Under emulation the class names the emulated processor, not the machine's.
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	for line := range strings.Lines(string(cpuinfo)) {
		if name, model, _ := strings.Cut(line, ":"); strings.TrimSpace(name) == "model name" {
			env.CPU = strings.TrimSpace(model)
			break
		}
	}
	return env
}

// settle waits until the machine is quiet, and returns the time.
func (r *run) settle(ctx context.Context) time.Time {
	if !quiet.Await(ctx) {
		r.report.Environment.BusyStarts++
	}
	return time.Now()
}

// settleForWrites is settle for a step that fills the page cache.
func (r *run) settleForWrites(ctx context.Context) time.Time {
	r.settle(ctx)
	quiet.WarmFreePages(r.size(4, 256) << 20)
	return time.Now()
}
