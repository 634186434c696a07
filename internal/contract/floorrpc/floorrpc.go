// Package floorrpc is the contract between a benchmark and its floor: bare VMMs on plain, warm
// files, with no Warren daemon on the path. The floor is the process
//
//	warren-hostd floor --data-dir DIR --capture ID --socket PATH [--vmm V] [--kernel P] [--assets-dir D]
//
// where DIR is the data directory of a running hostd. It copies the capture to plain files, listens
// on the Unix socket, and then prints one line on its standard output. On SIGTERM it stops its VMMs,
// removes its files and exits. It times itself, so these calls cost a sample nothing. They come one
// at a time.
package floorrpc

import (
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// The methods.
const (
	// Info describes the VMM, which the benchmark checks against Warren's.
	Info rpc.Method[rpc.Empty, hostrpc.Class] = "/floor/v1/info"
	// Launch starts VMMs, and returns once each waits for its restore. Their networks and their
	// private copies of the disk are made first, and are not in Elapsed. Firecracker's VMMs of one
	// capture share its memory file, and QEMU's each have a copy.
	Launch rpc.Method[LaunchRequest, Launched] = "/floor/v1/launch"
	// Restore restores waiting VMMs and greets their agents, taking turns as Warren's restores do.
	// Each then runs the script, if there is one.
	Restore rpc.Method[RunRequest, Timing] = "/floor/v1/restore"
	// Run runs the script in restored VMs, all at once.
	Run rpc.Method[RunRequest, Timing] = "/floor/v1/run"
	// Snapshot takes the VMM's own diff snapshot of a restored VM, which then runs on. It replaces
	// the last snapshot. Each VM is asked for at most one.
	Snapshot rpc.Method[VM, Snapshotted] = "/floor/v1/snapshot"
	// Keep sets the last snapshot aside, so that the next one does not replace it.
	Keep rpc.Method[rpc.Empty, rpc.Empty] = "/floor/v1/keep"
	// Reset stops every VMM, and returns once they are gone. The last snapshot stays.
	Reset rpc.Method[rpc.Empty, rpc.Empty] = "/floor/v1/reset"
)

// VM names one VMM of the floor.
type VM struct {
	ID int `json:"id"`
}

// LaunchRequest is the argument of Launch.
type LaunchRequest struct {
	Count int `json:"count"`
	// FromSnapshot makes the VMMs wait for the last snapshot instead of the capture.
	FromSnapshot bool `json:"from_snapshot,omitempty"`
	// FromKept makes each wait for another of the snapshots that were kept.
	FromKept bool `json:"from_kept,omitempty"`
}

// Launched is the reply of Launch.
type Launched struct {
	VMs []VM `json:"vms"`
	// Elapsed is the time that starting the processes took, all at once.
	Elapsed time.Duration `json:"elapsed"`
}

// RunRequest is the argument of Restore and Run.
type RunRequest struct {
	VMs []VM `json:"vms"`
	// Script runs as envd.Shell(Script). The call returns once it has exited everywhere, and fails
	// unless every exit code is zero.
	Script string `json:"script,omitempty"`
}

// Timing is the reply of Restore and Run.
type Timing struct {
	// Elapsed runs from the start of the work until every VM has given its first byte of standard
	// output.
	Elapsed time.Duration `json:"elapsed"`
}

// Snapshotted is the reply of Snapshot.
type Snapshotted struct {
	// Elapsed runs from the request to stop the vCPUs until device state and the changed pages are
	// written, unsynced, to plain files. Merging them into something restorable comes afterwards.
	Elapsed time.Duration `json:"elapsed"`
	// Bytes is the size of the changed pages.
	Bytes int64 `json:"bytes"`
}

// The methods for the disk benchmark.
const (
	// Output runs the script in one restored VM, and returns its standard output.
	Output rpc.Method[OutputRequest, string] = "/floor/v1/output"
	// TimeDrives runs the disk load on the host, straight on a drive of the storage server, once for
	// each front end that the server has.
	TimeDrives rpc.Method[DiskLoad, map[string]DiskTimes] = "/floor/v1/time-volumes"
)

// OutputRequest is the argument of Output.
type OutputRequest struct {
	VM
	Script string `json:"script"`
}

// DiskLoad is the argument of TimeDrives. The first call makes the layers, and later ones reuse them.
type DiskLoad struct {
	AreaMiB int `json:"area_mib"`
	Layers  int `json:"layers"`
}

// DiskTimes is the time per request of each case. `warren-hostd disk-load` prints one.
type DiskTimes map[string]time.Duration

// SequentialRead is what `warren-hostd sequential read` prints.
type SequentialRead struct {
	Bytes   int64         `json:"bytes"`
	Elapsed time.Duration `json:"elapsed"`
	// CRC is the IEEE CRC-32 of what was read.
	CRC uint32 `json:"crc"`
}
