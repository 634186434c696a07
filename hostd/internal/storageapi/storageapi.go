// Package storageapi is the contract between hostd and the storage server, over a Unix socket.
//
// The server also serves hostrpc's methods for stored data (WaitDurable, Forget, Verify
// and those of collection) under their own paths, and hostd passes those calls on.
//
// Slots live as long as the server's process. Committed captures survive its crash.
package storageapi

import (
	"encoding/json"
	"net/http"
	"path/filepath"
	"strconv"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/unixsocket"
)

// Names in the host's data directory. The server keeps everything else under "volumes".
const (
	SocketName = "volumes.sock"
	MountName  = "mnt"
)

// Files in a slot's directory, MountName/<slot>.
const (
	// MemoryFile is read-only, and one inode for all slots attached to the same capture.
	MemoryFile = "mem"
	// StateFile holds the VMM's device state. It is read-only, and absent for a boot.
	StateFile = "state"
	// MemoryOutFile exists from BeginCapture to Seal. It has the memory's size and records what
	// is written to it: written zeros are zeros, and unwritten ranges are the previous capture's.
	MemoryOutFile = "mem.out"
	// StateOutFile exists from BeginCapture to Seal. It starts empty and grows, up to 16 MiB.
	StateOutFile = "state.out"
)

// Drives is the number of a VM's drives. Drive 0 is the root. The others are spare: one block long,
// until Compose replaces them.
const Drives = 1 + hostrpc.MaxDrives

// DriveFile names a drive's file.
func DriveFile(i int) string { return "disk" + strconv.Itoa(i) }

// The methods.
const (
	// Configure opens the store and the cache, and resumes uploads. It comes before any other
	// call, and repeating it changes nothing. It returns Conflict if another cluster owns the
	// store, or if a running server is given another store. It does not wait out a store outage.
	Configure rpc.Method[Config, rpc.Empty] = "/volumes/v1/configure"
	// Watch returns the status as soon as its Version differs from the one given.
	Watch rpc.Method[WatchRequest, Status] = "/volumes/v1/watch"
	// ReadStats returns the counters alone. It is cheap.
	ReadStats rpc.Method[rpc.Empty, Stats] = "/volumes/v1/stats"

	// AddSlot makes an empty directory that only the uid and root can enter.
	AddSlot rpc.Method[AddSlotRequest, rpc.Empty] = "/volumes/v1/add-slot"
	// RemoveSlot discards a slot and whatever it has not committed. An unknown slot is ignored.
	RemoveSlot rpc.Method[Slot, rpc.Empty] = "/volumes/v1/remove-slot"
	// Describe reads a capture's manifest, from this host or from the store. A capture that is in
	// neither is Damaged.
	Describe rpc.Method[hostrpc.CaptureRef, Description] = "/volumes/v1/describe"
	// Attach fills an empty slot. A slot is attached once.
	Attach rpc.Method[AttachRequest, rpc.Empty] = "/volumes/v1/attach"

	// BeginCapture starts a capture. One that was begun and not committed has failed: the drives
	// keep all their data, and its memory is discarded.
	BeginCapture rpc.Method[BeginCaptureRequest, BeginCaptureReply] = "/volumes/v1/begin-capture"
	// AbortCapture frees the memory of a capture that has failed, at once.
	AbortCapture rpc.Method[Slot, rpc.Empty] = "/volumes/v1/abort-capture"
	// Seal is called while the vCPUs are stopped. It swaps in new heads, and neither copies nor
	// syncs. It fails if any write to the slot's files has failed.
	Seal rpc.Method[Slot, rpc.Empty] = "/volumes/v1/seal"
	// Commit records what was sealed as a capture that survives the crash of any process. The
	// server then uploads it, and holds it until Forget.
	Commit rpc.Method[CommitRequest, hostrpc.CaptureSize] = "/volumes/v1/commit"
	// Import commits a raw, sparse disk image as a disk-only capture.
	Import rpc.Method[ImportRequest, rpc.Empty] = "/volumes/v1/import"
)

// Config is the argument of Configure.
type Config struct {
	ClusterID string `json:"cluster_id"`
	// Store is an absolute directory or s3://bucket/prefix.
	Store      string `json:"store"`
	CacheBytes int64  `json:"cache_bytes"`
}

// WatchRequest is the argument of Watch. Version 0 is answered at once.
type WatchRequest struct {
	Version uint64 `json:"version"`
}

// Status is what the server has.
type Status struct {
	// Version changes when a capture is committed, becomes durable or is forgotten, when a slot
	// gains a fault, and when the disk's level or much of its room changes. It is never 0.
	Version  uint64                  `json:"version"`
	Slots    []SlotStatus            `json:"slots"`
	Captures []hostrpc.CaptureStatus `json:"captures"`
	// Store is the store's status. A change in it changes Version.
	Store hostrpc.StoreStatus `json:"store,omitzero"`
	// Stats is as of the reply. Most changes in it do not change Version.
	Stats Stats `json:"stats"`
}

// Stats is the server's counters.
type Stats struct {
	// FetchedBytes and UploadedBytes count all traffic with the store since the server started, and
	// what it has read from registries.
	FetchedBytes  int64 `json:"fetched_bytes"`
	UploadedBytes int64 `json:"uploaded_bytes"`
	// CacheBytes is the size of the cached chunks.
	CacheBytes int64 `json:"cache_bytes"`
	// PendingBytes is the size, before compression, of committed and compacted data that is only
	// on this host. Compacted data stays there until a capture uses it.
	PendingBytes int64 `json:"pending_bytes"`
	// RunningMerges counts compactions in progress, and Merges those that chains have taken.
	RunningMerges int64 `json:"running_merges"`
	Merges        int64 `json:"merges"`
	Disk          Disk  `json:"disk"`
	// Goroutines is their number in the storage server, which serves no metrics of its own.
	Goroutines int `json:"goroutines"`
}

// SlotStatus describes one slot.
type SlotStatus struct {
	Slot
	// Fault is set when a read of a drive or of memory, or a write to a drive, has failed for
	// good. The server delays its error to the VMM, so that hostd can end the VM first.
	Fault string `json:"fault,omitempty"`
	// Damaged says that the fault is in stored data, so that another try cannot help.
	Damaged bool `json:"damaged,omitempty"`
}

// Slot names a slot, with 1 to 64 lower-case letters, digits and hyphens. Names are not reused.
type Slot struct {
	Name string `json:"slot"`
}

// AddSlotRequest is the argument of AddSlot.
type AddSlotRequest struct {
	Slot
	UID uint32 `json:"uid"`
	// Block is FUSE if it is empty. With any other, the caller must Flush before each Seal.
	Block Block `json:"block,omitempty"`
}

// Description is the reply of Describe.
type Description struct {
	DiskBytes int64 `json:"disk_bytes"`
	// MemoryBytes is 0 for a disk-only capture.
	MemoryBytes int64 `json:"memory_bytes"`
	// Meta is what Commit or Import was given.
	Meta json.RawMessage `json:"meta"`
}

// AttachRequest is the argument of Attach.
type AttachRequest struct {
	Slot
	Capture string `json:"capture"`
	// BlankMemoryBytes, if set, is for a boot: the capture's memory and state are left out, and
	// MemoryFile is this many zeros.
	BlankMemoryBytes int64 `json:"blank_memory_bytes,omitempty"`
	// Blank is for measurements. The slot gets only a root drive of DiskBytes zeros, and cannot be captured.
	Blank bool `json:"blank,omitempty"`
	// Copying says that no guest will run, so the slot's reads tell nothing about what a restore needs.
	Copying bool `json:"copying,omitempty"`
	// DiskBytes, if set, grows the root drive.
	DiskBytes int64 `json:"disk_bytes,omitempty"`
	// LenientMemory lets the slot open MemoryFile for writing and punch holes in it, as QEMU does.
	// Holes are ignored and writes still fail. Without it both are refused, since a shared
	// writable mapping would reach other sandboxes through the page cache.
	LenientMemory bool `json:"lenient_memory,omitempty"`
}

// BeginCaptureRequest is the argument of BeginCapture.
type BeginCaptureRequest struct {
	Slot
	// DiskOnly makes no output files, and leaves the chain of memory layers alone.
	DiskOnly bool `json:"disk_only,omitempty"`
	// WantMemoryLayer asks for a MemoryLayer. The memory then goes either there or to MemoryOutFile.
	WantMemoryLayer bool `json:"lend,omitempty"`
}

// BeginCaptureReply is the reply of BeginCapture.
type BeginCaptureReply struct {
	// Full says that the slot's last capture of memory failed, and may have consumed the VMM's
	// record of changed pages. The VMM must not rely on that record this time.
	Full bool `json:"full,omitempty"`
	// Devices lists the writable drives that are block devices, for Flush.
	Devices []int `json:"devices,omitempty"`
	// MemoryLayer is nil unless it was asked for. The first release's server gives none.
	MemoryLayer *MemoryLayer `json:"loan,omitempty"`
}

// CommitRequest is the argument of Commit.
type CommitRequest struct {
	Slot
	// BlockMap is the result of layer.Writer.Finish, if the capture has a MemoryLayer.
	BlockMap []byte `json:"receipt,omitempty"`
	Capture  string `json:"capture"`
	// Meta is hostd's part of the manifest, at most 1 MiB.
	Meta json.RawMessage `json:"meta"`
	// Shared says that many lineages will start from this capture, as from a template. None of
	// them then compacts its layers away. An import is always shared.
	Shared bool `json:"shared,omitempty"`
	// Hurry starts the upload at once.
	Hurry bool `json:"hurry,omitempty"`
}

// ImportRequest is the argument of Import.
type ImportRequest struct {
	Capture string          `json:"capture"`
	Path    string          `json:"path"`
	Meta    json.RawMessage `json:"meta"`
}

// NewClient returns a client of the storage server that runs, or will run, in dataDir.
func NewClient(dataDir string) rpc.Client {
	return rpc.Client{HTTP: &http.Client{Transport: unixsocket.Transport(filepath.Join(dataDir, SocketName))}, Base: "http://volumes"}
}
