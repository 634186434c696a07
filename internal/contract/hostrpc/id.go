package hostrpc

import (
	"crypto/rand"
	"strings"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// CheckID returns rpc.Invalid unless id can name a sandbox or a capture, and so a file. The error
// calls it an ID of that kind.
func CheckID(kind, id string) error {
	if id == "" || len(id) > 64 || strings.Trim(id, "abcdefghijklmnopqrstuvwxyz0123456789") != "" {
		return rpc.Errorf(rpc.Invalid, "%s ID %.80q is not 1 to 64 lower-case letters and digits", kind, id)
	}
	return nil
}

// NewCaptureID names a capture that a host takes by itself. As in the control plane's own IDs, the
// sandbox's ID is part of it. So a leader that finds no record of the capture first asks what became
// of the sandbox, and does not discard its pause.
func NewCaptureID(sandbox string) string { return "c" + sandbox + strings.ToLower(rand.Text()[:19]) }
