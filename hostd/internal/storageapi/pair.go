package storageapi

import (
	"encoding/json"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Pair commits a disk-only capture in which a guest can compare two drives. Its root is the template's root
// drive, and its drives 1 and 2 are Before and After. It copies no data.
const Pair rpc.Method[PairRequest, PairReply] = "/volumes/v1/pair"

// PairRequest is the argument of Pair.
type PairRequest struct {
	Capture string          `json:"capture"`
	Before  DriveOf         `json:"before"`
	After   DriveOf         `json:"after"`
	Meta    json.RawMessage `json:"meta"`
}

// DriveOf names one of a capture's drives.
type DriveOf struct {
	Capture string `json:"capture"`
	Index   int    `json:"index,omitempty"`
	// Template takes only the drive's shared layers, which are the drive as its template or image has it.
	Template bool `json:"template,omitempty"`
}

// PairReply is the reply of Pair.
type PairReply struct {
	// MayDiffer has the first block and the length of runs of 4 KiB blocks, in order. All other blocks are the
	// same in both drives.
	MayDiffer [][2]uint32 `json:"may_differ,omitempty"`
}
