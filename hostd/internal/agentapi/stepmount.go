package agentapi

import "github.com/warren-vm/warren/internal/contract/rpc"

// Methods for the mounts of a build's step. EndStep removes the mounts, and all their files but those of caches.
const (
	// StageMount lets UnpackPath write a mount's files at its name under MountStaging. It reports whether they exist.
	StageMount rpc.Method[StagedFiles, bool] = "/warren/v1/stage-mount"
	// MountForStep makes the mounts.
	MountForStep rpc.Method[[]StepMount, rpc.Empty] = "/warren/v1/mount-for-step"
	// DropCaches deletes the files of all caches.
	DropCaches rpc.Method[rpc.Empty, rpc.Empty] = "/warren/v1/drop-caches"
)

const (
	// MountStore is where the root drive keeps mounts' files. PackPath leaves it out unless a source names it.
	MountStore = "/proc/.warren-mounts"
	// MountStaging shows MountStore from StageMount until MountForStep.
	MountStaging = ScriptDir + "/private/store"
	// CachePrefix begins the name of a cache's files.
	CachePrefix = "cache-"
)

// StagedFiles is the argument of StageMount.
type StagedFiles struct {
	Name string `json:"name"`
	// Clear deletes the files first.
	Clear bool `json:"clear,omitempty"`
}

// StepMount is one mount of MountForStep. See hostrpc.StepMount.
type StepMount struct {
	Kind     string `json:"kind"`
	Target   string `json:"target"`
	ReadOnly bool   `json:"read_only,omitempty"`
	// Name is that of the files of a bind mount or a cache.
	Name      string `json:"name,omitempty"`
	SizeBytes int64  `json:"size_bytes,omitempty"`
	UID       int    `json:"uid,omitempty"`
	GID       int    `json:"gid,omitempty"`
	Mode      uint32 `json:"mode,omitempty"`
	Secret    []byte `json:"secret,omitempty"`
}
