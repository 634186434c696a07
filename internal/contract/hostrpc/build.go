package hostrpc

import (
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Methods that hostd serves for builds. Each is abandoned if the caller goes away.
const (
	// Build runs steps in a guest and captures it, and returns once the captures are durable. The host
	// holds them until Forget. A failing step is reported in the result.
	Build rpc.Stream[BuildRequest, BuildOutput, BuildResult] = "/host/v1/build"
	// ReadDefaults returns the defaults that a durable capture carries.
	ReadDefaults rpc.Method[CaptureRef, Defaults] = "/host/v1/read-defaults"
	// DigestFiles returns a digest of the names, modes and contents that each copy takes from an upload.
	DigestFiles rpc.Method[DigestRequest, []FilesDigest] = "/host/v1/digest-files"
)

// UploadPath is followed by a new capture's ID, and takes a tar or a gzipped tar in a POST. The host keeps
// it as that capture, which no VM can start from, and answers once that is durable.
const UploadPath = "/host/v1/uploads/"

// StepVersion rises whenever a step comes to mean something else. It is part of the key of every cached step.
const StepVersion = 3

// Limits on an upload, after decompression.
const (
	MaxUploadBytes   = 8 << 30
	MaxUploadEntries = 250_000
)

// Defaults apply to commands that do not choose for themselves.
type Defaults struct {
	// User is a name or a number, with an optional ":group". Empty means root.
	User string `json:"user,omitempty"`
	// Workdir is the user's home if empty. A relative one starts there.
	Workdir string            `json:"workdir,omitempty"`
	Env     map[string]string `json:"env,omitempty"`
	// Command is nil if an earlier release made the capture, and so did not record it.
	Command *ImageCommand `json:"command,omitempty"`
}

// BuildRequest is the argument of Build.
type BuildRequest struct {
	// Capture is the ID to give the template's capture. If it is empty, only the steps are run.
	Capture string `json:"capture,omitempty"`
	// From is the durable capture, of any class, whose disk the build starts with. Empty means the
	// host's base image.
	From string `json:"from,omitempty"`
	// Machine.DiskMiB cannot be less than the size of the disk that the build starts with.
	Machine Machine `json:"machine"`
	Steps   []Step  `json:"steps,omitempty"`
	// Drives are attached before the steps.
	Drives []Drive `json:"drives,omitempty"`
	// Egress binds the steps and the start command.
	Egress Egress `json:"egress,omitzero"`
	// Defaults are the template's. Nil keeps those of From.
	Defaults *Defaults `json:"defaults,omitempty"`
	// Init runs after the steps and before StartCommand. Empty keeps that of From.
	Init string `json:"init,omitempty"`
	// StartCommand is left running in the capture. From's start command does not run unless it is
	// repeated here.
	StartCommand string `json:"start_command,omitempty"`
	// ReadyCommand is repeated until it succeeds, for up to ten minutes.
	ReadyCommand string `json:"ready_command,omitempty"`
	// StartEnv is added to the variables of those two commands.
	StartEnv map[string]string `json:"start_env,omitempty"`
}

// Step is one step of a build.
type Step struct {
	// Title names the step in the log and in a failure.
	Title string `json:"title"`
	// Capture is the ID to give the disk after the step. A step without one only logs its title.
	Capture string `json:"capture,omitempty"`
	Action
}

// Action is all that decides what a step does to a disk. It has one of the fields after Defaults.
type Action struct {
	Defaults Defaults `json:"defaults,omitzero"`

	Run  *Run  `json:"run,omitempty"`
	Copy *Copy `json:"copy,omitempty"`
	// MakeWorkdir creates Defaults.Workdir for Defaults.User, if it is missing.
	MakeWorkdir bool     `json:"make_workdir,omitempty"`
	AddUser     *AddUser `json:"add_user,omitempty"`
	Fetch       *Fetch   `json:"fetch,omitempty"`
	// DropCaches deletes what mounts of type cache have left on the disk.
	DropCaches bool `json:"drop_caches,omitempty"`
}

// Empty reports whether the action does nothing.
func (a Action) Empty() bool {
	return a.Run == nil && a.Copy == nil && !a.MakeWorkdir && a.AddUser == nil && a.Fetch == nil && !a.DropCaches
}

// Run runs a program. What it leaves running is killed.
type Run struct {
	Argv []string `json:"argv"`
	// Script, if set, is written to a temporary executable file, whose path is added to Argv.
	Script string `json:"script,omitempty"`
	// Optional makes a failure a line in the log, and shortens the time that the program gets.
	Optional bool        `json:"optional,omitempty"`
	Mounts   []StepMount `json:"mounts,omitempty"`
	// Exact starts the program as a container runtime would. See envd.StartRequest.
	Exact bool `json:"exact,omitempty"`
	// NoNetwork lets the program reach nothing outside the guest.
	NoNetwork bool `json:"no_network,omitempty"`
}

// Fetch downloads a file through the guest's network, and through the proxies that the step's variables name. The step's
// capture is not the disk, but an upload that holds the file.
type Fetch struct {
	URL string `json:"url"`
	// Name is the file's name in the upload.
	Name string `json:"name"`
	// Checksum, if set, is "sha256:" and the digest that the file must have.
	Checksum string `json:"checksum,omitempty"`
	// Authorization is the value of that header. It is a secret.
	Authorization string `json:"authorization,omitempty"`
}

// Copy copies files from one of Upload, Disk and Text.
type Copy struct {
	// Upload and Disk are captures.
	Upload string `json:"upload,omitempty"`
	Disk   string `json:"disk,omitempty"`
	// Text is the content of a file whose name is the only source.
	Text *string `json:"text,omitempty"`
	Selection
	// Extract unpacks the sources of an upload that are tar archives.
	Extract bool `json:"extract,omitempty"`
	// Dest starts at the working directory. It names a single file's copy, unless it is a directory
	// or ends in a slash.
	Dest string `json:"dest"`
	// Owner is given as Defaults.User is. If it is empty, the files of an upload become root's and the
	// others keep their owners.
	Owner string `json:"owner,omitempty"`
	// Mode, if set, replaces the permissions of all that is copied.
	Mode *uint32 `json:"mode,omitempty"`
	// ModeChange, if set, is a symbolic mode such as u+x, which is applied to them instead.
	ModeChange string    `json:"mode_change,omitempty"`
	Rules      CopyRules `json:"rules,omitempty"`
}

// CopyRules say how a copy treats what is at its destination.
type CopyRules string

const (
	// PlainRules leave a directory that exists as it is, and give a new destination its source's owner and mode.
	PlainRules CopyRules = ""
	// DockerfileRules are BuildKit's. A directory below the destination gets its source's owner and mode even if it
	// exists, and the destination itself never does. A destination that is a link is followed.
	DockerfileRules CopyRules = "dockerfile"
	// LinkRules are those of COPY --link. The result is as if the files were copied to an empty disk, which was then
	// laid over this one.
	LinkRules CopyRules = "link"
)

// Selection names files. A directory stands for its contents.
type Selection struct {
	Sources []string `json:"sources"`
	// Literal turns off wildcards, and copies a source that is a symbolic link as a link.
	Literal bool `json:"literal,omitempty"`
	// Exact turns off wildcards alone.
	Exact bool `json:"exact,omitempty"`
	// Parents keeps the directories that lead to each source, from its "/./" on if it has one.
	Parents bool `json:"parents,omitempty"`
	// Exclude has patterns as in .dockerignore, which start at each source that is a directory.
	Exclude []string `json:"exclude,omitempty"`
}

// AddUser creates an account with a home, if it is missing.
type AddUser struct {
	Name string `json:"name"`
	// Sudo lets the account use sudo without a password.
	Sudo bool `json:"sudo,omitempty"`
	// OpenDirs are created if missing, and made writable for everyone with all that they hold.
	OpenDirs []string `json:"open_dirs,omitempty"`
}

// BuildOutput is a piece of a build's log.
type BuildOutput struct {
	// Step is an index in the request's steps. Their number stands for the start and ready commands.
	Step int `json:"step"`
	// Title marks the line that begins a step.
	Title bool     `json:"title,omitempty"`
	Lines []string `json:"lines"`
}

// BuildResult is the reply of Build.
type BuildResult struct {
	// Done is the number of steps that succeeded. Their captures are durable.
	Done int `json:"done,omitempty"`
	// Incomplete has the indexes of the optional steps among them that failed, whose captures must not be cached.
	Incomplete []int `json:"incomplete,omitempty"`
	// Init is InitSystemd if the template's capture runs systemd.
	Init string `json:"init,omitempty"`
	// Failure is empty on success. Otherwise it names the step and holds the end of its output.
	Failure string `json:"failure,omitempty"`
	// StepVersion is the host's.
	StepVersion int `json:"step_version,omitempty"`
}

// DigestRequest is the argument of DigestFiles.
type DigestRequest struct {
	Upload     string      `json:"upload"`
	Selections []Selection `json:"selections"`
}

// FilesDigest is the digest of one selection, or says why it has none.
type FilesDigest struct {
	Digest  string `json:"digest,omitempty"`
	Failure string `json:"failure,omitempty"`
}

// MaxDrives is the number of drives that a VM can have besides its root.
const MaxDrives = 4

// Drive is an extra drive for a build to attach. It then belongs to every capture that descends from
// the build. It replaces one that the build's source has at the same path.
type Drive struct {
	// Capture's root drive is what the drive starts as.
	Capture string `json:"capture"`
	// Path is where the guest mounts it.
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only,omitempty"`
}
