package hostrpc

import (
	"regexp"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// A tree holds the files of one persistent volume, and has its ID. It is in the store, and one host,
// its home, serves it. A tree that an earlier release made lies in a site until its home has uploaded
// it. A site is a directory that one host has, or that several share.
const (
	// PutTree makes the host the tree's home, and sets the tree's limit. The host answers Damaged, and
	// leaves the home as it is, if the tree is neither whole in the store nor at its site.
	PutTree rpc.Method[PutTreeRequest, PutTreeReply] = "/host/v1/put-tree"
	// ReleaseTree makes a home store all that it has of the tree, and give it up. On another host it does nothing.
	ReleaseTree rpc.Method[TreeRef, rpc.Empty] = "/host/v1/release-tree"
	// DeleteTree deletes a tree from the store and the site. Deleting an unknown tree succeeds.
	DeleteTree rpc.Method[TreeRef, SweepResult] = "/host/v1/delete-tree"
	// SweepTrees deletes from the store what the trees that the host serves have no more use for.
	SweepTrees rpc.Method[SweepTreesRequest, SweepResult] = "/host/v1/sweep-trees"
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
	// Epoch orders the calls. A host cannot take a tree from one that got it with a higher epoch.
	Epoch uint64 `json:"epoch"`
}

// PutTreeReply is the reply of PutTree.
type PutTreeReply struct {
	// Stored says that the tree needs no site.
	Stored bool `json:"stored,omitempty"`
}

// SweepTreesRequest is the argument of SweepTrees.
type SweepTreesRequest struct {
	// Grace is how long an object must have been garbage. With none, the host first compacts the trees.
	Grace time.Duration `json:"grace,omitempty"`
}

// TreeReport is the part of a Report about trees.
type TreeReport struct {
	// Unserved names the trees that nodes have lately asked the host for, and whose home it is not.
	Unserved []string `json:"unserved,omitempty"`
}

// Mount puts a tree at a path in a guest.
type Mount struct {
	Tree string `json:"tree"`
	Path string `json:"path"`
}
