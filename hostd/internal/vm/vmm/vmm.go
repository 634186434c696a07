// Package vmm defines what hostd needs from a virtual machine monitor, and holds what the drivers
// share: the process and its console.
package vmm

import (
	"context"
	"errors"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/guestmem"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// ErrGone says that a jail's VMM no longer runs.
var ErrGone = errors.New("the VMM has exited")

// Jail is the place that was made for one VMM.
type Jail struct {
	// Dir is an empty directory for the driver's own files. Whoever made it removes it.
	Dir string
	// FilesDir is the directory in which the storage server's files for the slot appear.
	FilesDir string
	// UID is the VMM's user and group, which nothing else has.
	UID int
	// Tap names the guest's network device in the namespace that Enter joins. Empty means none.
	Tap string
	// Input, unless it is nil, is a pipe that leads to the guest's serial port.
	Input *os.File
	// Enter runs on the thread that starts the VMM, which is thrown away afterwards. It makes a process that is started
	// with attr begin in the jail's network namespace and cgroup. Call done after that start.
	Enter func(attr *syscall.SysProcAttr) (done func(), err error)
}

// Kernel is what a guest boots.
type Kernel struct {
	Image     string // an ELF vmlinux
	Initramfs string // may be empty
	// ID changes when either file does.
	ID string
}

// Traits are the ways in which a VMM's needs differ.
type Traits struct {
	// OverheadMiB is the most memory that the VMM needs beside the guest's.
	OverheadMiB int
	// LenientMemory is storageapi.AttachRequest's field of that name.
	LenientMemory bool
	// Enforces has a 1 for each limit that VM.SetRateLimits takes.
	Enforces hostrpc.RateLimits
	// SlowCaptures, unless it is nil, says why captures on this host cannot take the fastest way.
	SlowCaptures error
}

// Driver runs one kind of VMM.
type Driver interface {
	Class() hostrpc.Class
	Traits() Traits
	// Open does all that can be done in an empty jail, before the guest is known.
	Open(ctx context.Context, jail Jail) (VM, error)
	// Adopt takes over a VM that outlived hostd, given its process from FindProcess. Its vCPUs
	// can be stopped and its process frozen, so nothing is asked of it before Resume.
	Adopt(ctx context.Context, jail Jail, p *Process) (VM, error)
}

// VM is one VMM. It is started once: by Boot, or by Prepare and Restore. Calls must not overlap.
type VM interface {
	// Boot starts a kernel on the jail's drives.
	Boot(ctx context.Context, m hostrpc.Machine, k Kernel) error
	// Prepare does all that can be done before a restore, once the slot's files are attached.
	Prepare(ctx context.Context, m hostrpc.Machine) error
	// Restore loads the capture and returns once the vCPUs run.
	Restore(ctx context.Context) error
	// SetRateLimits replaces all limits of a started VM, also any that its capture has brought.
	SetRateLimits(ctx context.Context, l hostrpc.RateLimits) error
	// Pause stops the vCPUs and drains I/O.
	Pause(ctx context.Context) error
	// Resume starts the vCPUs if they are stopped.
	Resume(ctx context.Context) error
	// Capture saves a paused VM: its device state to storageapi.StateOutFile, and the memory that changed
	// since its last capture or its start to either out or storageapi.MemoryOutFile. With full, it assumes
	// that any number of its earlier captures were lost.
	Capture(ctx context.Context, full bool, out guestmem.Sink) error
	// Process is nil until the VMM has been launched.
	Process() *Process
	// Close lets go of the VMM and leaves it running.
	Close()
}

// AheadCopier is a VM that can shorten its stop for a capture.
type AheadCopier interface {
	// CopyAhead saves changed memory while the vCPUs run, but for moments. The Capture that follows, with
	// the same out, then saves only what changes meanwhile. It returns how long the vCPUs were stopped,
	// and after an error they may still be.
	CopyAhead(ctx context.Context, out guestmem.Sink) (stopped time.Duration, err error)
}

// KernelArgs returns the guest's command line, with a driver's own options added.
func KernelArgs(own ...string) string {
	return strings.Join(append([]string{
		"console=ttyS0", "quiet", "pci=off", "i8042.noaux", "i8042.nokbd", "cryptomgr.notests",
		// After an oops or a panic the kernel must end the VM at once.
		"oops=panic", "panic=-1",
		// Neither has a use here, and each wakes an idle guest.
		"nowatchdog", "sysctl.vm.compaction_proactiveness=0",
		// Huge pages would make a guest copy, and a capture store, 2 MiB for each touched byte.
		"transparent_hugepage=never", "page_reporting.page_reporting_order=2",
		// Debian's list adds AppArmor, under which dockerd runs no container unless the image has AppArmor's tools.
		"lsm=landlock,lockdown,yama,bpf",
		agentapi.RootParameter + "=/dev/vda",
	}, own...), " ")
}
