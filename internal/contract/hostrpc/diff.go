package hostrpc

import "github.com/warren-vm/warren/internal/contract/rpc"

// Diff lists the files of a sandbox that differ from its template's or a capture's, and leaves the sandbox
// as it was. Errors: NotFound if the VM does not run, Invalid if neither side has the path.
const Diff rpc.Method[DiffRequest, DiffResult] = "/host/v1/diff"

// Limits of a DiffResult.
const (
	MaxChanges         = 100_000
	MaxChangePathBytes = 16 << 20
)

// DiffRequest is the argument of Diff. The host must be able to restore the memory of the captures that it names.
type DiffRequest struct {
	// VM is a running sandbox's. A paused sandbox has Capture instead.
	VM      VM     `json:"vm,omitzero"`
	Capture string `json:"capture,omitempty"`
	// Base is the capture to compare with. Empty means the template's layers in the sandbox's own drives.
	Base string `json:"base,omitempty"`
	// Path is clean and absolute. Only that file or directory is compared.
	Path string `json:"path"`
}

// DiffResult is the reply of Diff.
type DiffResult struct {
	Changes []FileChange `json:"changes,omitempty"`
	// Truncated says that a limit has left changes out.
	Truncated bool `json:"truncated,omitempty"`
}

// FileChange is one file that differs. All of it comes from a guest.
type FileChange struct {
	// Path is bytes because a file's name need not be UTF-8.
	Path   []byte `json:"path"`
	Change string `json:"change"`
	Type   string `json:"type"`
	Size   int64  `json:"size,omitempty"`
}

// Values of FileChange.Change.
const (
	FileAdded   = "added"
	FileChanged = "changed"
	FileDeleted = "deleted"
)

// Values of FileChange.Type.
const (
	TypeFile      = "file"
	TypeDirectory = "directory"
	TypeSymlink   = "symlink"
	TypeOther     = "other"
)
