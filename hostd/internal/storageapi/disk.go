package storageapi

import (
	"context"
	"fmt"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// The methods for room on the host's disk.
const (
	// AskRoom says how much hostd may write to a file of its own before it asks again. It waits up to 20 s for
	// data to be moved to the store, and is Busy if the file would take room that sandboxes need.
	AskRoom rpc.Method[rpc.Empty, Room] = "/volumes/v1/ask-room"
	// ReserveRoom frees room for a slot's capture, and keeps other writers out of it until a call with 0 bytes, or for
	// 2 minutes. It returns when there is that much, or no more can be freed, or 20 s have passed. It is Unavailable
	// while the store takes no data.
	ReserveRoom rpc.Method[ReserveRequest, rpc.Empty] = "/volumes/v1/reserve-room"
)

// Room is the reply of AskRoom.
type Room struct {
	Bytes int64 `json:"bytes"`
}

// ReserveRequest is the argument of ReserveRoom.
type ReserveRequest struct {
	Slot
	Bytes int64 `json:"bytes"`
}

// DiskLevel says how short of room the host's disk is. Each level has the measures of the ones before it.
type DiskLevel int

// The levels.
const (
	DiskNormal   DiskLevel = iota
	DiskMoving             // written data is moved to the store
	DiskRefusing           // no new sandbox starts
	DiskHolding            // the largest writers wait
	DiskFull               // all writers wait, and no sandbox resumes
)

func (l DiskLevel) String() string {
	return [...]string{"normal", "moving", "refusing", "holding", "full"}[l]
}

// Disk is the state of the file system that the server's files are on.
type Disk struct {
	Level          DiskLevel `json:"level"`
	Bytes          int64     `json:"bytes"`
	AvailableBytes int64     `json:"available_bytes"`
	// MovedBytes is the size, before compression, of all that has been moved to the store for lack of room.
	MovedBytes int64 `json:"moved_bytes"`
	// Held counts the slots whose writes wait for room.
	Held int `json:"held"`
}

// FileRoom keeps the files that hostd writes from taking the room that sandboxes need. It is not safe for concurrent use.
type FileRoom struct {
	Storage rpc.Client
	left    int64
}

// Take returns once so many more bytes may be written.
func (r *FileRoom) Take(ctx context.Context, bytes int) error {
	for r.left < int64(bytes) {
		room, err := AskRoom.Call(ctx, r.Storage, rpc.Empty{})
		if err != nil {
			return fmt.Errorf("ask for room: %w", err)
		}
		r.left += room.Bytes
	}
	r.left -= int64(bytes)
	return nil
}
