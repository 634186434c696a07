package state

import (
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// The JSON of every record is a stored format. Fields are only added, never renamed or reused.

// Teams that every cluster has.
const (
	// SystemTeam owns the cluster, its hosts, and the templates that every team may use.
	SystemTeam = "warren"
	// DefaultTeam owns the first key.
	DefaultTeam = "default"
)

// BaseTemplate is the name of the built-in template.
const BaseTemplate = "base"

// Cluster is the one record about the cluster itself.
type Cluster struct {
	ID              string    `json:"id"`
	Team            string    `json:"team"`
	AuthorityCert   []byte    `json:"authority_cert"`
	AuthorityKey    []byte    `json:"authority_key"`
	JoinTokenHashes []string  `json:"join_token_hashes,omitempty"`
	CreatedAt       time.Time `json:"created_at"`

	Store StoreRecord `json:"store,omitzero"`
}

// Host is a host that has reported at least once. What it reports stays out of Raft.
type Host struct {
	ID       string    `json:"id"`
	Team     string    `json:"team"`
	Hostname string    `json:"hostname"`
	JoinedAt time.Time `json:"joined_at"`
	Standing Standing  `json:"standing,omitempty"`
	// Address is the one exception: gateways need it on nodes that get no reports.
	Address string `json:"address,omitempty"`
	// ActivitySeq is the Seq of the last item that RecordActivity has taken from the host.
	ActivitySeq uint64 `json:"activity_seq,omitempty"`
	// ToldUntil is a time up to which the host has told of its VMs' CPU time. ToldAll says that it has told of all, and gets no more VMs.
	ToldUntil time.Time `json:"told_until,omitzero"`
	ToldAll   bool      `json:"told_all,omitempty"`
}

// Capture exists for as long as a template, a snapshot or a sandbox refers to it. Once the record
// is gone, nothing can refer to it again, and collection may delete its data.
type Capture struct {
	ID      string          `json:"id"`
	Team    string          `json:"team"`
	Class   hostrpc.Class   `json:"class"`
	Machine hostrpc.Machine `json:"machine"`
	// Holder is the host with the only copy. It is empty once the capture is in the store.
	Holder string `json:"holder,omitempty"`
	// Lost says that the only copy is gone. Only running sandboxes still refer to such a capture.
	Lost     bool `json:"lost,omitempty"`
	DiskOnly bool `json:"disk_only,omitempty"`
	// Image is the Content of the images that this is the disk of, or that AddImageCapture recorded it for.
	Image string `json:"image,omitempty"`
	// SizeOf is the capture that a sized capture was booted from, until it is evicted. Used, in Unix
	// seconds, lags behind its last use by up to an hour.
	SizeOf string `json:"size_of,omitempty"`
	Used   int64  `json:"used,omitempty"`
	// Links decides which of the team's registry logins a host gets along with the capture.
	Links Links `json:"links,omitempty"`
	// Size is known for the captures of sandboxes, but not for those of version 1.
	Size hostrpc.CaptureSize `json:"size,omitzero"`
	// Parent is the capture that this one follows. Its record may be gone.
	Parent string `json:"parent,omitempty"`
	// KeepsFallback gives its sandbox a Fallback even without a lease. Captures of version 1 lack it.
	KeepsFallback bool      `json:"keeps_fallback,omitempty"`
	CreatedAt     time.Time `json:"created_at"`
}

// Durable reports whether the capture is in the store.
func (c Capture) Durable() bool { return c.Holder == "" }

// Template is a name for a build.
type Template struct {
	ID   string `json:"id"`
	Team string `json:"team"`
	Name string `json:"name"`
	// Of is the ID of the template that this record is a tag of.
	Of string `json:"of,omitempty"`
	// Active is the last build that succeeded, which sandboxes start from. Its ID is empty until one has.
	Active Build `json:"active,omitzero"`
	// Attempt is a later build that runs or has failed. Its ID is empty if there is none.
	Attempt Build `json:"attempt,omitzero"`
	// Reservations, and the count of those that became Builds, are for all of the template's tags.
	Reservations []Reservation `json:"reservations,omitempty"`
	Builds       int           `json:"builds,omitempty"`
	// TaggedAt is when Active was given this tag, if it was built for another.
	TaggedAt  time.Time `json:"tagged_at,omitzero"`
	CreatedAt time.Time `json:"created_at"`
	UpdatedAt time.Time `json:"updated_at"`
}

// Building reports whether a build runs or waits to.
func (t Template) Building() bool { return t.Attempt.ID != "" && t.Attempt.FinishedAt.IsZero() }

// Latest returns the last build that was asked for.
func (t Template) Latest() Build {
	if t.Attempt.ID != "" {
		return t.Attempt
	}
	return t.Active
}

// InForce returns the build whose recipe describes the template. A failed update changes nothing.
func (t Template) InForce() Build {
	if t.Building() || t.Active.ID == "" {
		return t.Attempt
	}
	return t.Active
}

// Recipe is what a user asked a build to do. A zero value inherits from the parent.
type Recipe struct {
	// Image is the reference, as given, of an image that takes the parent's place.
	Image string `json:"image,omitempty"`
	// Pull is for this one build, and is never stored.
	Pull PullOptions `json:"-"`
	// From is the parent's ID or name, as given.
	From         string            `json:"from,omitempty"`
	Machine      hostrpc.Machine   `json:"machine"`
	Env          map[string]string `json:"env,omitempty"`
	Run          []string          `json:"run,omitempty"`
	StartCommand string            `json:"start_command,omitempty"`
	ReadyCommand string            `json:"ready_command,omitempty"`
	Init         string            `json:"init,omitempty"`
	Drives       []Drive           `json:"drives,omitempty"`
	Entrypoint   bool              `json:"entrypoint,omitempty"`

	RateLimits hostrpc.RateLimits `json:"rate_limits,omitzero"`

	// Dockerfile names its own base. Context is the name of the upload that it copies from.
	Dockerfile string            `json:"dockerfile,omitempty"`
	Context    string            `json:"context,omitempty"`
	Target     string            `json:"target,omitempty"`
	BuildArgs  map[string]string `json:"build_args,omitempty"`
	// Secrets has the IDs of SecretValues, which are for this one build and are never stored.
	Secrets      []string          `json:"secrets,omitempty"`
	SecretValues map[string][]byte `json:"-"`

	// Builder marks a recipe from E2B's template builder, which alone has the fields below.
	Builder bool   `json:"builder,omitempty"`
	Steps   []Step `json:"steps,omitempty"`
	// FreeDiskMiB is the least free space that the disk must have after the steps.
	FreeDiskMiB int `json:"free_disk_mib,omitempty"`
	// MaxSize bounds the CPUs and the memory that a create may ask for. A zero field sets no bound.
	MaxSize hostrpc.Machine `json:"max_size,omitzero"`
}

// Traits are a template's values after inheritance, which it passes on to its children.
type Traits struct {
	Machine      hostrpc.Machine   `json:"machine"`
	Env          map[string]string `json:"env,omitempty"`
	StartCommand string            `json:"start_command,omitempty"`
	ReadyCommand string            `json:"ready_command,omitempty"`
	Init         string            `json:"init,omitempty"`
	// Drives describes those that the captures carry, as far as recipes have named them.
	Drives []Drive `json:"drives,omitempty"`
	// Entrypoint sets Settings.Entrypoint for each of the template's sandboxes.
	Entrypoint bool `json:"entrypoint,omitempty"`
	// RateLimits go into the lineage of each of the template's sandboxes.
	RateLimits hostrpc.RateLimits `json:"rate_limits,omitzero"`
	// BuildEnv holds the variables that only steps and the start and ready commands see.
	BuildEnv map[string]string `json:"build_env,omitempty"`
	// Shell and OnBuild are what those instructions have set, for Dockerfiles that are built on the template.
	Shell   []string `json:"shell,omitempty"`
	OnBuild []string `json:"on_build,omitempty"`
	// Lineage is that of the snapshots that the template was built from.
	Lineage Lineage `json:"lineage,omitempty"`
}

// Build is one making of a template.
type Build struct {
	ID     string `json:"id"`
	Recipe Recipe `json:"recipe"`
	Traits Traits `json:"traits"`
	// Parent is the ID of a template or a snapshot. It is empty for the base image.
	Parent string `json:"parent,omitempty"`
	// From and Holds are the captures that a try reads. They are held until the build finishes.
	From  string   `json:"from,omitempty"`
	Holds []string `json:"holds,omitempty"`
	// NoCache runs every step again.
	NoCache bool `json:"no_cache,omitempty"`
	// Replaces holds the IDs of builds of the same recipe that were running when this one began.
	Replaces []string `json:"replaces,omitempty"`
	// OtherTags are given to the build if it succeeds.
	OtherTags []string `json:"other_tags,omitempty"`
	Tries     int      `json:"tries,omitempty"`
	// Captures holds one capture for each class of host. The first is the build's own result.
	Captures   []string  `json:"captures,omitempty"`
	Failure    string    `json:"failure,omitempty"`
	FailedStep string    `json:"failed_step,omitempty"`
	Log        string    `json:"log,omitempty"`
	StartedAt  time.Time `json:"started_at"`
	FinishedAt time.Time `json:"finished_at,omitzero"`
}

// Pool keeps sandboxes of one template warm, and sets rules for all of that template's sandboxes.
type Pool struct {
	ID         string `json:"id"`
	Team       string `json:"team"`
	Name       string `json:"name"`
	TemplateID string `json:"template_id"`
	Warm       int    `json:"warm"`
	// MaxSandboxes bounds the running sandboxes, unless it is 0.
	MaxSandboxes int    `json:"max_sandboxes,omitempty"`
	PolicyID     string `json:"policy_id,omitempty"`
	// HostSelector holds the labels that a host must have to start the pool's sandboxes.
	HostSelector hostrpc.Labels `json:"host_selector,omitempty"`
	// RateLimits bind the pool's sandboxes, beside their template's.
	RateLimits hostrpc.RateLimits `json:"rate_limits,omitzero"`
	// Egress binds the pool's sandboxes, beside their own rules.
	Egress    Egress    `json:"egress,omitzero"`
	CreatedAt time.Time `json:"created_at"`
	UpdatedAt time.Time `json:"updated_at"`
}

// Duration keeps the spelling that a user gave, so that it reads back unchanged. Empty is zero.
type Duration string

// Value returns the length of a duration that was validated.
func (d Duration) Value() time.Duration {
	v, _ := time.ParseDuration(string(d))
	return v
}

// Policy rules the captures of a pool's sandboxes. A zero value turns its rule off.
type Policy struct {
	ID             string    `json:"id"`
	Team           string    `json:"team"`
	Name           string    `json:"name"`
	Interval       Duration  `json:"interval,omitempty"`
	KeepLast       int       `json:"keep_last,omitempty"`
	MaxAge         Duration  `json:"max_age,omitempty"`
	PauseAfterIdle Duration  `json:"pause_after_idle,omitempty"`
	WaitDurable    bool      `json:"wait_durable,omitempty"`
	QuickPause     bool      `json:"quick_pause,omitempty"` // wait_durable was given as false
	OnHostLoss     string    `json:"on_host_loss,omitempty"`
	CreatedAt      time.Time `json:"created_at"`
	UpdatedAt      time.Time `json:"updated_at"`
}

// Phase is where a sandbox is in its life.
type Phase string

// The phases.
const (
	Warm    Phase = "warm" // running in a pool, and invisible to users
	Running Phase = "running"
	Paused  Phase = "paused"
	Ended   Phase = "ended" // final; the record stays for a while, to say why
)

// Sandbox is one microVM, through all its runs.
type Sandbox struct {
	ID    string `json:"id"`
	Team  string `json:"team"`
	Phase Phase  `json:"phase"`
	// Run is the present run, or the last.
	Run
	Origin
	Settings
	// ForkOf is the sandbox that this one is a fork of. Forks of version 1 lack it.
	ForkOf string `json:"fork_of,omitempty"`
	// Capture is the one that the sandbox last started from or made.
	Capture string `json:"capture,omitempty"`
	// Fallback is the sandbox's last durable capture, for as long as Capture is not durable.
	Fallback string `json:"fallback,omitempty"`
	// Snapshot is the nearest snapshot that the sandbox descends from.
	Snapshot     string `json:"snapshot,omitempty"`
	AccessToken  string `json:"access_token"`
	TrafficToken string `json:"traffic_token,omitempty"`
	// IdempotencyKey and RequestHash identify the create call, if it gave a key.
	IdempotencyKey string `json:"idempotency_key,omitempty"`
	RequestHash    string `json:"request_hash,omitempty"`

	CreatedAt    time.Time `json:"created_at"`
	Deadline     time.Time `json:"deadline,omitzero"`
	RunningSince time.Time `json:"running_since,omitzero"`
	PausedAt     time.Time `json:"paused_at,omitzero"`
	// RetainedSince is what PausedRetention counts from, if it is later than PausedAt.
	RetainedSince time.Time `json:"retained_since,omitzero"`
	// CheckpointedAt is what a policy's interval counts from. Time spent paused moves it on.
	CheckpointedAt time.Time `json:"checkpointed_at,omitzero"`
	// Dozing marks a pause that the owner did not ask for, or was never told of. The sandbox keeps
	// its deadline and wakes on its next request.
	Dozing bool `json:"dozing,omitempty"`
	// Displaced marks a dozing sandbox that had to leave its host. It resumes without a request.
	Displaced bool `json:"displaced,omitempty"`
	// Idle marks a displaced sandbox that waits for free room. No other is paused to make room for it.
	Idle     bool     `json:"idle,omitempty"`
	Restored Restored `json:"restored,omitzero"`
	End      End      `json:"end,omitzero"`
}

// VM names the sandbox's present or last run.
func (s Sandbox) VM() hostrpc.VM { return hostrpc.VM{Sandbox: s.ID, Epoch: s.Epoch} }

// HasVM reports whether a host should be running the sandbox.
func (s Sandbox) HasVM() bool { return s.Phase == Running || s.Phase == Warm }

// Awake reports whether the sandbox runs, as far as its owner is concerned.
func (s Sandbox) Awake() bool { return s.Phase == Running || s.Phase == Paused && s.Dozing }

// Run is one VM of a sandbox.
type Run struct {
	Host    string          `json:"host"`
	Epoch   uint64          `json:"epoch"`
	Class   hostrpc.Class   `json:"class"`
	Machine hostrpc.Machine `json:"machine"`
	// Lease, unless it is 0, is how long the host runs the VM without word from the leader.
	Lease time.Duration `json:"lease,omitempty"`
}

// Origin is what a sandbox was created from. A fork has its source's.
type Origin struct {
	// TemplateID and TemplateName are those of a template or a snapshot.
	TemplateID   string `json:"template_id"`
	TemplateName string `json:"template_name,omitempty"`
	// RootTemplateID and BuildID name the template's build at the root of the ancestry.
	RootTemplateID string `json:"root_template_id"`
	BuildID        string `json:"build_id"`
	// Lineage is read with View.LineageOf.
	Lineage Lineage `json:"lineage,omitempty"`
}

// Settings are what the owner chose. They last through pause, resume and rollback, and a fork has
// its parent's. api/settings.go reads and shows them, and vms.SettingsOf passes them on to the host.
type Settings struct {
	Env      map[string]string `json:"env,omitempty"`
	Metadata map[string]string `json:"metadata,omitempty"`
	Egress   Egress            `json:"egress,omitzero"`
	Mounts   []Mount           `json:"mounts,omitempty"`
	// Entrypoint runs the image's ENTRYPOINT and CMD, once after each boot.
	Entrypoint bool `json:"entrypoint,omitempty"`
	// PrivateTraffic puts the guest's ports behind a traffic token.
	PrivateTraffic bool   `json:"private_traffic,omitempty"`
	MaskHost       string `json:"mask_host,omitempty"`
	// HTTPSPorts are the guest's ports that speak TLS.
	HTTPSPorts []int `json:"https_ports,omitempty"`
	// PausedRetention, unless it is 0, is how long the sandbox may stay paused before it ends.
	PausedRetention time.Duration `json:"paused_retention,omitempty"`
	// AutoPause pauses the sandbox at its deadline instead of ending it.
	AutoPause         bool `json:"auto_pause,omitempty"`
	AutoPauseDiskOnly bool `json:"auto_pause_disk_only,omitempty"`
	AutoResume        bool `json:"auto_resume,omitempty"`
	// Size is what the create asked for, where a zero field kept the source's. Run.Machine is what the sandbox has.
	Size hostrpc.Machine `json:"size,omitzero"`
	// Timeout is the one that the sandbox was created with.
	Timeout time.Duration `json:"timeout,omitempty"`
}

// Egress holds outbound rules as they were given. Entries are as in hostrpc.Egress.
type Egress struct {
	NoInternet bool     `json:"no_internet,omitempty"`
	Allow      []string `json:"allow,omitempty"`
	Deny       []string `json:"deny,omitempty"`
	// DNSServers are allowed too, if Allow holds a domain.
	DNSServers []string `json:"dns_servers,omitempty"`
	Forward    *Forward `json:"forward,omitempty"`
}

// IsZero reports whether there are no rules.
func (e Egress) IsZero() bool {
	return !e.NoInternet && len(e.Allow)+len(e.Deny)+len(e.DNSServers) == 0 && e.Forward == nil
}

// Cause says why a sandbox ended.
type Cause string

// The causes.
const (
	WorkloadFault Cause = "workload"
	PlatformFault Cause = "platform"
	TimedOut      Cause = "timeout"
	Deleted       Cause = "deleted"
)

// End is how a sandbox ended.
type End struct {
	Cause  Cause     `json:"cause"`
	Reason string    `json:"reason,omitempty"`
	At     time.Time `json:"at"`
	// Acknowledged says that the owner deleted the sandbox after a fault had ended it.
	Acknowledged bool `json:"acknowledged,omitempty"`
}

// Snapshot is a capture that sandboxes can start from or roll back to.
type Snapshot struct {
	ID        string `json:"id"`
	Team      string `json:"team"`
	Name      string `json:"name,omitempty"`
	SandboxID string `json:"sandbox_id"`
	Capture   string `json:"capture"`
	// Parent is the nearest ancestor that still exists.
	Parent         string `json:"parent,omitempty"`
	RootTemplateID string `json:"root_template_id"`
	BuildID        string `json:"build_id"`
	// Lineage is read with View.SnapshotLineage.
	Lineage Lineage `json:"lineage,omitempty"`
	// Env holds the sandbox's own variables, which its processes in the capture have seen.
	Env map[string]string `json:"env,omitempty"`
	// Metadata is the sandbox's. Snapshots of version 1 lack it.
	Metadata map[string]string `json:"metadata,omitempty"`
	// PolicyID marks a checkpoint: a policy took it and may prune it, and it ends with its sandbox.
	PolicyID string `json:"policy_id,omitempty"`
	// ExpiresAt marks a snapshot that Warren made when it lost the sandbox.
	ExpiresAt time.Time `json:"expires_at,omitzero"`
	// Pending hides a snapshot until its capture is durable.
	Pending   bool      `json:"pending,omitempty"`
	CreatedAt time.Time `json:"created_at"`
}
