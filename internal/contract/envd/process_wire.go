package envd

import (
	"encoding/json"
	"fmt"
)

// ProcessConfig says what to run.
type ProcessConfig struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args,omitempty"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitempty"`
}

// Size is the size of a terminal.
type Size struct {
	Cols uint16 `json:"cols"`
	Rows uint16 `json:"rows"`
}

// PTY describes a terminal.
type PTY struct {
	Size Size `json:"size"`
}

// Selector names a command by its PID or, if that is zero, by its tag.
type Selector struct {
	PID int    `json:"pid,omitempty"`
	Tag string `json:"tag,omitempty"`
}

// StartRequest is the request of Start.
type StartRequest struct {
	Process ProcessConfig `json:"process"`
	PTY     *PTY          `json:"pty,omitempty"`
	Tag     string        `json:"tag,omitempty"`
	// Stdin is true if absent.
	Stdin *bool `json:"stdin,omitempty"`
	// Exact and InEntrypoint are Warren's additions. Exact starts the command as a container runtime would: no other shell
	// stands in for a missing /bin/bash, USER and LOGNAME are not set, and a login shell may replace PATH.
	Exact bool `json:"exact,omitempty"`
	// InEntrypoint implies Exact, and makes the call FailedPrecondition unless the entrypoint runs. The command then
	// ends soon after its own process does, even if others hold its output open.
	InEntrypoint bool `json:"inEntrypoint,omitempty"`
}

// ProcessRequest is the request of Connect and CloseStdin.
type ProcessRequest struct {
	Process Selector `json:"process"`
}

// ProcessResponse is a message of the Start and Connect streams.
type ProcessResponse struct {
	Event ProcessEvent `json:"event"`
}

// ProcessEvent has one field set.
type ProcessEvent struct {
	Start     *Selector `json:"start,omitempty"`
	Data      *Output   `json:"data,omitempty"`
	End       *Exit     `json:"end,omitempty"`
	Keepalive *Empty    `json:"keepalive,omitempty"`
}

// Output has one field set.
type Output struct {
	Stdout []byte `json:"stdout,omitempty"`
	Stderr []byte `json:"stderr,omitempty"`
	PTY    []byte `json:"pty,omitempty"`
}

// Exit says how a command ended.
type Exit struct {
	// Code is -1 after death by a signal.
	Code   int  `json:"exitCode"`
	Exited bool `json:"exited"`
	// Status reads "exit status 1" or "signal: killed".
	Status string `json:"status"`
	// Error is empty after success. It names the cause if the guest ran out of memory or PIDs.
	Error string `json:"error,omitempty"`
	// Signal is the one that killed the command. It is Warren's addition, which only a command with Exact has.
	Signal Signal `json:"signal,omitempty"`
}

// ShellCode returns the code that a shell would report, which after a signal is 128 plus its number.
func (e Exit) ShellCode() int {
	if e.Signal != 0 {
		return 128 + int(e.Signal)
	}
	return e.Code
}

// ProcessInfo describes a running command.
type ProcessInfo struct {
	PID    int           `json:"pid"`
	Tag    string        `json:"tag,omitempty"`
	Config ProcessConfig `json:"config"`
}

// ListResponse is the reply of List.
type ListResponse struct {
	Processes []ProcessInfo `json:"processes"`
}

// Input has one field set.
type Input struct {
	Stdin []byte `json:"stdin,omitempty"`
	PTY   []byte `json:"pty,omitempty"`
}

// InputRequest is the request of SendInput.
type InputRequest struct {
	Process Selector `json:"process"`
	Input   Input    `json:"input"`
}

// StreamInputRequest is a message of the StreamInput stream. It has one field set.
type StreamInputRequest struct {
	Start     *ProcessRequest `json:"start,omitempty"`
	Data      *InputRequest   `json:"data,omitempty"`
	Keepalive *Empty          `json:"keepalive,omitempty"`
}

// UpdateRequest is the request of Update.
type UpdateRequest struct {
	Process Selector `json:"process"`
	PTY     *PTY     `json:"pty,omitempty"`
}

// SignalRequest is the request of SendSignal.
type SignalRequest struct {
	Process Selector `json:"process"`
	Signal  Signal   `json:"signal"`
}

// Signal is a Linux signal number. E2B names SIGKILL and SIGTERM; Warren's agent takes any number.
type Signal int

// Common signals.
const (
	SIGHUP  Signal = 1
	SIGINT  Signal = 2
	SIGKILL Signal = 9
	SIGTERM Signal = 15
)

// UnmarshalJSON reads a name or a number, as Protobuf's JSON form of an enum allows.
func (s *Signal) UnmarshalJSON(data []byte) error {
	switch string(data) {
	case `"SIGNAL_SIGKILL"`:
		*s = SIGKILL
	case `"SIGNAL_SIGTERM"`:
		*s = SIGTERM
	default:
		if json.Unmarshal(data, (*int)(s)) != nil {
			return fmt.Errorf("unknown signal %.40s", data)
		}
	}
	return nil
}
