package hostrpc

import (
	"regexp"

	"github.com/warren-vm/warren/internal/rpc"
)

// A tree holds the files of one persistent volume, and has its ID. It lies in a site: a directory
// that one host has, or that several share. One of them, the tree's home, serves it. A node's call
// for a tree makes the host that gets it the home. A host that lacks the tree answers Damaged.
const (
	// PutTree makes a tree, or changes its limit.
	PutTree rpc.Method[PutTreeRequest, rpc.Empty] = "/host/v1/put-tree"
	// DeleteTree returns once the tree's space is free. Deleting an unknown tree succeeds.
	DeleteTree rpc.Method[TreeRef, rpc.Empty] = "/host/v1/delete-tree"
)

// Paths whose bodies are not JSON. Each refuses with rpc.WriteError.
const (
	// TreeContentPath, followed by "ID/file", "ID/dir" or "ID/path", is E2B's content API.
	TreeContentPath = "/host/v1/tree-content/"
	// TreeCallPath, followed by "ID/SESSION", takes a POST of one request from a guest's mount.
	TreeCallPath = "/host/v1/tree-call/"
	// TreeRelayPath is TreeCallPath at a node, which passes the call on to the tree's home. It
	// answers NotFound for a volume that was deleted.
	TreeRelayPath = "/control/v1/tree-call/"
)

// MaxTreeCallBytes bounds the request and the reply at TreeCallPath.
const MaxTreeCallBytes = 260 << 10

// MaxMounts bounds the persistent volumes of one sandbox.
const MaxMounts = 8

var treeNamePattern = regexp.MustCompile(`^[a-z0-9][a-z0-9-]{0,127}$`)

// IsTreeName reports whether s can be the ID of a tree, or a session.
func IsTreeName(s string) bool { return treeNamePattern.MatchString(s) }

// TreeRef names a tree.
type TreeRef struct {
	Tree string `json:"tree"`
}

// PutTreeRequest is the argument of PutTree.
type PutTreeRequest struct {
	TreeRef
	// Create makes the tree if it is missing.
	Create   bool  `json:"create,omitempty"`
	MaxBytes int64 `json:"max_bytes"`
}

// Mount puts a tree at a path in a guest.
type Mount struct {
	Tree string `json:"tree"`
	Path string `json:"path"`
}
