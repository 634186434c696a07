package hostrpc

import (
	"crypto/rand"
	"strings"
)

// NewCaptureID names a capture that a host takes by itself. As in the control plane's own IDs, the
// sandbox's ID is part of it. So a leader that finds no record of the capture first asks what became
// of the sandbox, and does not discard its pause.
func NewCaptureID(sandbox string) string { return "c" + sandbox + strings.ToLower(rand.Text()[:19]) }
