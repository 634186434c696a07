package storageapi

import (
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Methods for disks whose blocks stay in a registry.
const (
	// Link commits an overlaybd image as a disk-only capture without metadata. The disk is a whole
	// number of MiB, and at least hostrpc.BaseDiskMiB. It survives a crash only once it is durable.
	Link rpc.Method[LinkRequest, rpc.Empty] = "/volumes/v1/link"
	// AwaitLoginWanted returns once the server is about to connect to a registry.
	AwaitLoginWanted rpc.Method[rpc.Empty, hostrpc.LoginRef] = "/volumes/v1/await-login-wanted"
	// GiveLogin answers that. The server keeps the answer in memory only.
	GiveLogin rpc.Method[RegistryAccess, rpc.Empty] = "/volumes/v1/give-login"
)

// LinkRequest is the argument of Link.
type LinkRequest struct {
	Capture string              `json:"capture"`
	Image   hostrpc.LinkedImage `json:"image"`
}

// RegistryAccess is the argument of GiveLogin.
type RegistryAccess struct {
	hostrpc.LoginRef
	Login hostrpc.RegistryLogin `json:"login,omitzero"`
	// Mirrors are the host's, each as REGISTRY=URL.
	Mirrors []string `json:"mirrors,omitempty"`
	// Allowed holds the entries of the host's --allow-registry.
	Allowed []string `json:"allowed,omitempty"`
}
