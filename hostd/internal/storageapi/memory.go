package storageapi

import "github.com/warren-vm/warren/internal/contract/rpc"

// FirstPages names the parts of an attached slot's MemoryFile that its restore will probably read
// first, once they are on this host. It names none if the file is not new to the page cache.
//
// The caller can then have them read ahead, through a descriptor with O_NOATIME, which only root may
// ask for. Such a read never waits for the store, and its failure is no fault of the slot.
const FirstPages rpc.Method[Slot, []Range] = "/volumes/v1/first-pages"

// OwnPages is like FirstPages, for the pages that the sandbox wrote before its capture. Each call names more of
// them, until one names none.
const OwnPages rpc.Method[Slot, []Range] = "/volumes/v1/own-pages"

// Range is an offset and a length, in bytes.
type Range [2]int64

// FreeMemory says that the host is short of memory. The server frees what it keeps only for speed.
const FreeMemory rpc.Method[rpc.Empty, rpc.Empty] = "/volumes/v1/shed"

// MemoryLayer is a new layer of memory for the caller to write, with layer.OpenWriter. That saves the round trip and the
// copy which each write to MemoryOutFile costs.
type MemoryLayer struct {
	Path  string `json:"path"`
	Bytes int64  `json:"bytes"`
}
