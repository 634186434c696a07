// Package ids makes the control plane's identifiers and secrets.
package ids

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"strings"
)

// Kind is the letter that an ID begins with.
type Kind string

// The kinds.
const (
	Cluster  Kind = "w"
	Node     Kind = "n"
	Backup   Kind = "a"
	Key      Kind = "k"
	Template Kind = "t"
	Pool     Kind = "p"
	Policy   Kind = "r"
	Sandbox  Kind = "i"
	Snapshot Kind = "s"
	Volume   Kind = "v"
	// Request is a call of the API.
	Request Kind = "q"
	// Built is a capture that a build made.
	Built Kind = "b"
)

const (
	length = 20
	// captured begins the ID of a sandbox's capture.
	captured = "c"
)

// New returns an ID of 20 lower-case letters and digits, which fits a DNS label.
func New(kind Kind) string { return string(kind) + random(length-len(kind)) }

// NewCapture returns an ID for a capture of the sandbox. It holds the sandbox's ID, so that a
// capture that Raft has no record of can still be traced to the operations that might record it.
func NewCapture(sandboxID string) string { return captured + sandboxID + random(length-len(captured)) }

// CapturedSandbox returns the argument that NewCapture had, if it made the ID.
func CapturedSandbox(captureID string) (string, bool) {
	if len(captureID) != 2*length || !strings.HasPrefix(captureID, captured) {
		return "", false
	}
	return captureID[len(captured):][:length], true
}

// KeptSnapshot returns the ID of the snapshot that is kept of a sandbox that the platform has ended.
func KeptSnapshot(sandboxID string) string { return string(Snapshot) + sandboxID[len(Sandbox):] }

func random(n int) string { return strings.ToLower(rand.Text()[:n]) }

// NewToken returns a secret of 40 hexadecimal digits.
func NewToken() string {
	var b [20]byte
	_, _ = rand.Read(b[:]) // never fails
	return hex.EncodeToString(b[:])
}

// NewAPIKey returns a key in the only form that all E2B clients accept.
func NewAPIKey() string { return "e2b_" + NewToken() }

// Hash is what Raft keeps of a secret. Secrets are random, so a fast hash is enough.
func Hash(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:])
}
