package client

import (
	"context"
	"net/http"
)

// DiffRequest is the argument of [Client.Diff].
type DiffRequest struct {
	// Snapshot is the ID or name of the snapshot to compare with. Empty means the template or image at the
	// root of the sandbox's ancestry, as it was built then.
	Snapshot string `json:"snapshot,omitempty"`
	// Path is an absolute path. If it is set, only that file or directory is compared.
	Path string `json:"path,omitempty"`
}

// Diff lists the files of a sandbox that differ from a template's or a snapshot's.
type Diff struct {
	// Changes has a directory before what is in it, and the names of one directory in the order of their bytes.
	Changes []FileChange `json:"changes"`
	// Truncated says that more differs than the limit of 100,000 changes, or of 16 MiB of paths.
	Truncated bool `json:"truncated,omitempty"`
}

// ChangeKind says how a file differs.
type ChangeKind string

// The kinds of change.
const (
	FileAdded   ChangeKind = "added"
	FileChanged ChangeKind = "changed" // in its content, type, permissions, owner or extended attributes
	FileDeleted ChangeKind = "deleted"
)

// FileChange is one file that differs.
type FileChange struct {
	// Path is absolute, and text from the guest. Bytes that are not UTF-8 are replaced by U+FFFD.
	Path string `json:"path"`
	// RawPath holds the exact bytes of a path that is not UTF-8.
	RawPath []byte     `json:"raw_path,omitempty"`
	Change  ChangeKind `json:"change"`
	// Type is "file", "directory", "symlink" or "other". Like Size, it is the sandbox's, unless the file was deleted.
	Type string `json:"type"`
	// Size is a regular file's, in bytes.
	Size int64 `json:"size,omitempty"`
}

// Diff compares the files of a running or paused sandbox with its template's or a snapshot's, and leaves
// the sandbox as it was. It takes seconds, since the comparison runs in a VM of its own.
//
// POST /warren/v1/sandboxes/{id}/diff, 200.
func (c *Client) Diff(ctx context.Context, id string, req DiffRequest) (Diff, error) {
	return call[Diff](ctx, c, http.MethodPost, at("sandboxes", id, "diff"), req)
}
