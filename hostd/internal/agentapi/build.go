package agentapi

import "github.com/warren-vm/warren/internal/contract/rpc"

// Methods for builds. They need no program in the image. A build always runs the host's own agent.
const (
	// MakeWorkdir creates the default working directory for the default user, if it is missing.
	MakeWorkdir rpc.Method[rpc.Empty, rpc.Empty] = "/warren/v1/make-workdir"
	// AddUser creates an account with a home, if it is missing.
	AddUser rpc.Method[NewUser, rpc.Empty] = "/warren/v1/add-user"
	// EndStep leaves the guest's processes and files as a boot from its disk would: it kills every process,
	// removes the step's mounts and ScriptDir, writes the files that a boot writes, and saves those of /run to the disk.
	EndStep rpc.Method[rpc.Empty, rpc.Empty] = "/warren/v1/end-step"
	// ReadState returns a digest of each part of the guest's state that only a boot resets, by its name.
	ReadState rpc.Method[StateScope, map[string]string] = "/warren/v1/read-state"
)

// Paths that take a POST, with their argument as JSON in the query parameter ArgumentParameter. They report errors in the
// same form as methods.
const (
	// PackPath takes a hostrpc.Selection, and answers with a tar of those files of the root drive. It
	// aborts the connection if it cannot finish.
	PackPath = "/warren/v1/pack"
	// UnpackPath takes a Destination, and such a tar as the body. It answers with lines for the build's log.
	UnpackPath = "/warren/v1/unpack"

	ArgumentParameter = "argument"
)

// ConnectPath is as DialPath, but joins the caller to the host and port in the query parameter "address". A failure's
// body is its cause, as plain text.
const ConnectPath = "/warren/v1/connect"

// StepTag is the tag of a command that ends with its own process, even if others hold its output open.
const StepTag = "warren-build-step"

// ScriptDir is where a step may keep a file that must not reach the disk.
const ScriptDir = "/dev/.warren-step"

// StateScope is the argument of ReadState.
type StateScope struct {
	// FilesOnly leaves out the parts that only a program can change.
	FilesOnly bool `json:"files_only,omitempty"`
}

// NewUser is the argument of AddUser. See hostrpc.AddUser.
type NewUser struct {
	Name     string   `json:"name"`
	Sudo     bool     `json:"sudo,omitempty"`
	OpenDirs []string `json:"open_dirs,omitempty"`
}

// Destination is the argument of UnpackPath. See hostrpc.Copy.
type Destination struct {
	Path       string  `json:"path"`
	Owner      string  `json:"owner,omitempty"`
	Mode       *uint32 `json:"mode,omitempty"`
	ModeChange string  `json:"mode_change,omitempty"`
	Rules      string  `json:"rules,omitempty"`
}
