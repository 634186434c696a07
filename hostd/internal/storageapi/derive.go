package storageapi

import (
	"crypto/rand"
	"encoding/json"
	"strings"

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

// Compose commits a disk-only capture with the drives of several others. It copies no data.
const Compose rpc.Method[ComposeRequest, rpc.Empty] = "/volumes/v1/compose"

// ComposeRequest is the argument of Compose.
type ComposeRequest struct {
	Capture string `json:"capture"`
	// From has the drives that are not replaced.
	From   string          `json:"from"`
	Drives []DriveSource   `json:"drives,omitempty"`
	Meta   json.RawMessage `json:"meta"`
}

// DriveSource replaces one of the spare drives with the root drive of a capture.
type DriveSource struct {
	Index   int    `json:"index"`
	Capture string `json:"capture"`
	// ReadOnly takes the write permission from the drive's file, here and in all later captures. The
	// server refuses to open such a file for writing, whoever asks.
	ReadOnly bool `json:"read_only,omitempty"`
}

const scratchSuffix = "scratch"

// NewScratchID names a capture that is only a step to another. The control plane never hears of
// it, and hostd discards any that it finds when it starts.
func NewScratchID() string { return strings.ToLower(rand.Text()) + "0" + scratchSuffix }

// IsScratch reports whether NewScratchID made the ID.
func IsScratch(capture string) bool { return strings.HasSuffix(capture, "0"+scratchSuffix) }
