package volumeapi

import "github.com/warren-vm/warren/internal/rpc"

// ReturnMemory ends the Loan of a capture. Seal fails without it.
const ReturnMemory rpc.Method[ReturnMemoryRequest, rpc.Empty] = "/volumes/v1/return-memory"

// Loan takes the place of MemoryOutFile for a caller that copies the guest's memory itself. It is the
// file beneath, to be opened with layer.OpenLoan, which saves one copy of each page.
type Loan struct {
	Path  string `json:"path"`
	Bytes int64  `json:"bytes"`
}

// ReturnMemoryRequest is the argument of ReturnMemory.
type ReturnMemoryRequest struct {
	Slot
	Receipt []byte `json:"receipt"`
}
