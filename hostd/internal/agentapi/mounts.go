package agentapi

import (
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// MountDrive mounts an extra drive. It is called only after a boot, and so on this release's agent.
const MountDrive rpc.Method[Mount, rpc.Empty] = "/warren/v1/mount-drive"

// Mount is the argument of MountDrive.
type Mount struct {
	// Drive counts from the root's, which is 0. It holds an ext4 file system.
	Drive int `json:"drive"`
	// Path is created if it is missing.
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only,omitempty"`
}

// MountVolumes makes these the guest's only persistent volumes, and leaves alone those that it has
// already. It returns a port for each, to which hostd connects to speak package fileop's protocol.
const MountVolumes rpc.Method[[]hostrpc.Mount, []int] = "/warren/v1/mount-trees"
