package floorrpc

import (
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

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
