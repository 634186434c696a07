package agentapi

import (
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// MountTrees makes these the guest's only persistent volumes, and leaves alone those that it has
// already. It returns a port for each, to which hostd connects to speak package fileop's protocol.
const MountTrees rpc.Method[[]hostrpc.Mount, []int] = "/warren/v1/mount-trees"
