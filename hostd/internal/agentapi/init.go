package agentapi

import (
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Methods that make systemd the guest's first process. hostd calls them only in a guest that runs no command and has the
// host's own agent.
const (
	// HandOver has the agent give up PID 1. Unless the reply names an obstacle, the agent ends, and a new one prints
	// HandedOverLine and needs a greeting.
	HandOver rpc.Method[rpc.Empty, HandOverReply] = "/warren/v1/hand-over"
	// StartSystemd follows HandOver. It runs systemd, and answers once that has started its units.
	StartSystemd rpc.Method[SystemdRequest, SystemdReply] = "/warren/v1/start-systemd"
)

// HandedOverLine is printed once the agent that follows a HandOver listens.
const HandedOverLine = "warren-guest: handed over"

// HandOverReply is the reply of HandOver.
type HandOverReply struct {
	// Obstacle, unless it is empty, says why the guest cannot run systemd. Nothing has changed then.
	Obstacle string `json:"obstacle,omitempty"`
}

// SystemdRequest is the argument of StartSystemd.
type SystemdRequest struct {
	// Wait is the longest time to wait for the units.
	Wait time.Duration `json:"wait"`
}

// SystemdReply is the reply of StartSystemd.
type SystemdReply struct {
	// Finished is false if units were still starting after the wait.
	Finished bool `json:"finished"`
}
