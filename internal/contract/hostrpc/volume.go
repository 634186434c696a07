package hostrpc

import (
	"regexp"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Methods that hostd serves for volumes. A volume's files are in the store, and one host, its home,
// serves them. A volume that an earlier release made lies in a site until its home has uploaded it.
// A site is a directory that one host has, or that several share. On the wire a volume is a "tree".
const (
	// PutVolume makes the host the volume's home, and sets the volume's limit. The host answers Damaged, and
	// leaves the home as it is, if the volume is neither whole in the store nor at its site.
	PutVolume rpc.Method[PutVolumeRequest, PutVolumeReply] = "/host/v1/put-tree"
	// ReleaseVolume makes a home store all that it has of the volume, and give it up. On another host it does nothing.
	ReleaseVolume rpc.Method[VolumeRef, rpc.Empty] = "/host/v1/release-tree"
	// DeleteVolume deletes a volume from the store and the site. Deleting an unknown volume succeeds.
	DeleteVolume rpc.Method[VolumeRef, SweepResult] = "/host/v1/delete-tree"
	// SweepVolumes deletes from the store what the volumes that the host serves have no more use for.
	SweepVolumes rpc.Method[SweepVolumesRequest, SweepResult] = "/host/v1/sweep-trees"
)

// Paths whose bodies are not JSON. Each refuses with rpc.WriteError.
const (
	// VolumeContentPath, followed by "ID/file", "ID/dir" or "ID/path", is E2B's content API.
	VolumeContentPath = "/host/v1/tree-content/"
	// VolumeCallPath, followed by "ID/SESSION", takes a POST of one request from a guest's mount.
	VolumeCallPath = "/host/v1/tree-call/"
	// VolumeRelayPath is VolumeCallPath at a node, which passes the call on to the volume's home. It
	// answers NotFound for a volume that was deleted.
	VolumeRelayPath = "/control/v1/tree-call/"
)

// MaxVolumeCallBytes bounds the request and the reply at VolumeCallPath.
const MaxVolumeCallBytes = 260 << 10

// MaxMounts bounds the persistent volumes of one sandbox.
const MaxMounts = 8

var volumeNamePattern = regexp.MustCompile(`^[a-z0-9][a-z0-9-]{0,127}$`)

// IsVolumeName reports whether s can be the ID of a volume, or a session.
func IsVolumeName(s string) bool { return volumeNamePattern.MatchString(s) }

// VolumeRef names a volume.
type VolumeRef struct {
	Volume string `json:"tree"`
}

// PutVolumeRequest is the argument of PutVolume.
type PutVolumeRequest struct {
	VolumeRef
	// Create makes the volume if it is missing.
	Create   bool  `json:"create,omitempty"`
	MaxBytes int64 `json:"max_bytes"`
	// Epoch orders the calls. A host cannot take a volume from one that got it with a higher epoch.
	Epoch uint64 `json:"epoch"`
}

// PutVolumeReply is the reply of PutVolume.
type PutVolumeReply struct {
	// Stored says that the volume needs no site.
	Stored bool `json:"stored,omitempty"`
}

// SweepVolumesRequest is the argument of SweepVolumes.
type SweepVolumesRequest struct {
	// Grace is how long an object must have been garbage. With none, the host first compacts the volumes.
	Grace time.Duration `json:"grace,omitempty"`
}

// VolumeReport is the part of a Report about volumes.
type VolumeReport struct {
	// Unserved names the volumes that nodes have lately asked the host for, and whose home it is not.
	Unserved []string `json:"unserved,omitempty"`
}

// Mount puts a volume at a path in a guest.
type Mount struct {
	Volume string `json:"tree"`
	Path   string `json:"path"`
}
