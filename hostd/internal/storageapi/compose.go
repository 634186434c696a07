package storageapi

import (
	"crypto/rand"
	"encoding/json"
	"strings"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Compose commits a disk-only capture with the drives of several others. It copies no data.
const Compose rpc.Method[ComposeRequest, rpc.Empty] = "/volumes/v1/compose"

// ComposeRequest is the argument of Compose.
type ComposeRequest struct {
	Capture string `json:"capture"`
	// From has the drives that are not replaced.
	From   string          `json:"from"`
	Drives []DriveSource   `json:"drives,omitempty"`
	Meta   json.RawMessage `json:"meta"`
}

// DriveSource replaces one of the spare drives with the root drive of a capture.
type DriveSource struct {
	Index   int    `json:"index"`
	Capture string `json:"capture"`
	// ReadOnly takes the write permission from the drive's file, here and in all later captures. The
	// server refuses to open such a file for writing, whoever asks.
	ReadOnly bool `json:"read_only,omitempty"`
}

const scratchSuffix = "scratch"

// NewScratchID names a capture that is only a step to another. The control plane never hears of
// it, and hostd discards any that it finds when it starts.
func NewScratchID() string { return strings.ToLower(rand.Text()) + "0" + scratchSuffix }

// IsScratch reports whether NewScratchID made the ID.
func IsScratch(capture string) bool { return strings.HasSuffix(capture, "0"+scratchSuffix) }
