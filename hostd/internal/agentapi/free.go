package agentapi

import "github.com/warren-vm/warren/internal/contract/rpc"

// The methods by which hostd learns of deleted files' blocks. The first release's agent has neither.
const (
	// ListFree returns blocks of a drive that its file system did not use at some time during the
	// call. It returns none, at little cost, unless about MinFreedBytes have been freed since the
	// last NoteDiscarded, or if the drive is not mounted for writing at the path.
	ListFree rpc.Method[FreeRequest, FreeBlocks] = "/warren/v1/list-free"
	// NoteDiscarded says that the host has dealt with a whole list.
	NoteDiscarded rpc.Method[Discarded, rpc.Empty] = "/warren/v1/note-discarded"
)

const (
	// FreeBlockBytes is the unit of FreeBlocks.
	FreeBlockBytes = 4096
	// MinFreedBytes is the least that is worth a list.
	MinFreedBytes = 4 << 20
	// MaxFreeRuns bounds one reply of ListFree.
	MaxFreeRuns = 16384
)

// FreeRequest is the argument of ListFree.
type FreeRequest struct {
	Drive int    `json:"drive"`
	Path  string `json:"path"`
	// From is 0, or the Next of the previous reply.
	From uint32 `json:"from,omitempty"`
}

// FreeBlocks is the reply of ListFree.
type FreeBlocks struct {
	// Runs has the first block and the length of each run, in order.
	Runs [][2]uint32 `json:"runs,omitempty"`
	// Next is the block at which the list goes on, or 0 if it is complete.
	Next uint32 `json:"next,omitempty"`
	// Done is the argument for NoteDiscarded. Only the first reply of a list has it.
	Done *Discarded `json:"done,omitempty"`
}

// Discarded is the argument of NoteDiscarded.
type Discarded struct {
	Drive int `json:"drive"`
	// Churn is the bytes written to the drive since the boot, less those in use, when the list began.
	// It grows with each block that is freed or overwritten.
	Churn int64 `json:"churn"`
}

// DropCache frees the guest's page cache, except pages that programs have mapped. The balloon then returns the freed pages
// to the host.
const DropCache rpc.Method[rpc.Empty, rpc.Empty] = "/warren/v1/drop-cache"
