package agentapi

import (
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// CompareDrives mounts drives 1 and 2, and lists how the files of the second differ from those of the first. It is
// called once, in a guest that was booted for it, so its agent is always of hostd's own release.
const CompareDrives rpc.Method[CompareRequest, CompareReply] = "/warren/v1/compare-drives"

// CompareRequest is the argument of CompareDrives.
type CompareRequest struct {
	// Path is clean, and absolute within the drives. No symbolic link in it is followed.
	Path string `json:"path"`
	// MayDiffer is storageapi.PairReply's field of that name.
	MayDiffer [][2]uint32 `json:"may_differ,omitempty"`
}

// CompareReply is the reply of CompareDrives.
type CompareReply struct {
	hostrpc.DiffResult
	// Found says that at least one of the drives has the path.
	Found bool `json:"found,omitempty"`
}
