package storageapi

import "github.com/warren-vm/warren/internal/contract/rpc"

// The methods that take deleted files' blocks out of a drive while its guest runs. The caller marks
// the drive, then asks the guest which blocks are free, and passes those on. A call that is late,
// repeated or lost destroys nothing.
const (
	// MarkDrive starts to record which blocks of a writable drive are written. It replaces the
	// drive's earlier mark.
	MarkDrive rpc.Method[Drive, Mark] = "/volumes/v1/mark-drive"
	// Discard zeroes the free blocks that have not been written since the mark, and uses the mark up.
	// It returns Conflict if the mark has been used or replaced.
	Discard rpc.Method[DiscardRequest, Discarded] = "/volumes/v1/discard"
)

// Drive names one of a slot's drives.
type Drive struct {
	Slot
	Index int `json:"drive"`
}

// Mark is the reply of MarkDrive.
type Mark struct {
	ID uint64 `json:"id"`
	// OwnBytes is the most that Discard could free: the data that is not a template's or an image's.
	OwnBytes int64 `json:"own_bytes"`
}

// DiscardRequest is the argument of Discard.
type DiscardRequest struct {
	Drive
	Mark uint64 `json:"mark"`
	// Free has the first block and the length of each run of free 4 KiB blocks, in order. Each block
	// must have been free at some time after MarkDrive returned.
	Free [][2]uint32 `json:"free,omitempty"`
}

// Discarded is the reply of Discard.
type Discarded struct {
	Bytes int64 `json:"bytes"`
}
