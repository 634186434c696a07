package client

import (
	"context"
	"crypto/rand"
	"net/http"
	"strconv"
	"time"
)

// SandboxState says whether a sandbox runs.
type SandboxState string

// The states of a sandbox.
const (
	SandboxRunning SandboxState = "running"
	SandboxPaused  SandboxState = "paused"
	// SandboxEnded is final. The record stays for a while, to say why.
	SandboxEnded SandboxState = "ended"
)

// Sandbox is one microVM.
type Sandbox struct {
	ID           string       `json:"id"`
	Team         string       `json:"team"`
	TemplateID   string       `json:"template_id"`
	TemplateName string       `json:"template_name,omitempty"`
	PoolID       string       `json:"pool_id,omitempty"`
	State        SandboxState `json:"state"`
	// Durable says that a paused sandbox's capture is in the store, and so survives its host.
	Durable bool `json:"durable"`
	// DiskOnly says that a paused sandbox's capture has no memory, so that it will boot.
	DiskOnly bool `json:"disk_only,omitempty"`
	// Host is the ID of the host that runs the sandbox, or last did.
	Host string `json:"host,omitempty"`
	// Epoch rises with each start, resume and rollback.
	Epoch uint64 `json:"epoch"`
	// AccessToken admits its holder to commands and files. Listings leave it out.
	AccessToken string `json:"access_token,omitempty"`
	// TrafficToken admits its holder to the ports of a sandbox with private traffic, in the header
	// E2b-Traffic-Access-Token. Listings leave it out.
	TrafficToken   string `json:"traffic_token,omitempty"`
	PrivateTraffic bool   `json:"private_traffic,omitempty"`
	// Egress holds the sandbox's own rules, without those of its pool.
	Egress     Egress            `json:"egress,omitzero"`
	CPUCount   int               `json:"cpu_count"`
	MemoryMB   int               `json:"memory_mb"`
	DiskMB     int               `json:"disk_mb"`
	Metadata   map[string]string `json:"metadata,omitempty"`
	AutoPause  bool              `json:"auto_pause,omitempty"`
	AutoResume bool              `json:"auto_resume,omitempty"`
	Mounts     []Mount           `json:"mounts,omitempty"`
	CreatedAt  time.Time         `json:"created_at"`
	// Entrypoint says that the sandbox runs its image's ENTRYPOINT and CMD.
	Entrypoint bool `json:"entrypoint,omitempty"`
	// Dozing marks a sandbox that Warren paused by itself, and that its next request wakes.
	Dozing bool `json:"dozing,omitempty"`
	// Deadline is when a running sandbox is ended, or paused if AutoPause is set.
	Deadline time.Time `json:"deadline,omitzero"`
	// Restored is set once the sandbox has been set back to an earlier capture by its policy.
	Restored *SandboxRestore `json:"restored,omitempty"`
	// End is set in the state SandboxEnded.
	End *SandboxEnd `json:"end,omitempty"`
}

// Egress narrows what a sandbox may reach. No rule opens its host, other sandboxes, or private and
// link-local ranges, and its pool's rules apply as well.
type Egress struct {
	// NoInternet denies "0.0.0.0/0".
	NoInternet bool `json:"no_internet,omitempty"`
	// DenyOut closes IPv4 addresses and ranges.
	DenyOut []string `json:"deny_out,omitempty"`
	// AllowOut makes exceptions to what is denied. If that is "0.0.0.0/0", they can also be domains, as
	// "example.com" or "*.example.com".
	AllowOut []string `json:"allow_out,omitempty"`
	// DNSServers are IPv4 addresses that are allowed too, if a domain is.
	DNSServers []string `json:"dns_servers,omitempty"`
	// Headers maps a domain, or "*." and one, to the headers that are set on HTTPS requests to it. A value can
	// hold a [Secret]'s placeholder. It allows nothing that is denied.
	Headers map[string]map[string]string `json:"headers,omitempty"`
	Proxy   *EgressProxy                 `json:"proxy,omitempty"`
}

// SandboxEnd says why a sandbox ended.
type SandboxEnd struct {
	// Cause is "workload" if the guest panicked or shut down, "platform" if Warren or its host
	// failed, and "timeout" if the deadline passed. Others may be added.
	Cause string `json:"cause"`
	// Reason is for people. It can hold text from the guest's console.
	Reason string    `json:"reason,omitempty"`
	At     time.Time `json:"at"`
}

// CreateSandboxRequest is the argument of [Client.CreateSandbox].
type CreateSandboxRequest struct {
	// Template is the ID or name of a template or a snapshot, or the reference of an image. Empty means "base".
	Template string `json:"template,omitempty"`
	// CPUCount, MemoryMB and DiskMB size the sandbox. Zero keeps the source's own value. The first create
	// of a size boots it, and is ErrBusy if that takes over 40 s. A disk cannot shrink, and a snapshot
	// starts only at its own size.
	CPUCount int `json:"cpu_count,omitempty"`
	MemoryMB int `json:"memory_mb,omitempty"`
	DiskMB   int `json:"disk_mb,omitempty"`
	// TimeoutSeconds is the time until the deadline. Zero means 300.
	TimeoutSeconds int               `json:"timeout_seconds,omitempty"`
	Env            map[string]string `json:"env,omitempty"`
	Metadata       map[string]string `json:"metadata,omitempty"`
	// Mounts are persistent volumes. Forks have them too; sandboxes from a snapshot do not.
	Mounts []Mount `json:"mounts,omitempty"`
	// Egress holds from the first command on. Forks have it too; sandboxes from a snapshot do not.
	Egress Egress `json:"egress,omitzero"`
	// PrivateTraffic lets only the holders of the sandbox's traffic token reach its ports.
	PrivateTraffic bool `json:"private_traffic,omitempty"`
	// AutoPause pauses the sandbox at its deadline instead of ending it.
	AutoPause bool `json:"auto_pause,omitempty"`
	// AutoResume lets traffic wake the sandbox when it is paused.
	AutoResume bool `json:"auto_resume,omitempty"`
	// Entrypoint starts the ENTRYPOINT and CMD of the image or the Dockerfile, with the sandbox's variables. They run once,
	// and again after a boot from the disk. If they cannot start, the call is ErrInvalid.
	Entrypoint bool `json:"entrypoint,omitempty"`
	// UniqueMetadata is a key of Metadata. If a running or paused sandbox of the team has the same value for it, the call
	// is ErrConflict, with CodeNotUnique. Forks copy metadata all the same.
	UniqueMetadata string `json:"unique_metadata,omitempty"`
}

// CodeNotUnique is the ErrorCode of a create that its UniqueMetadata refuses.
const CodeNotUnique = "not_unique"

// CreateSandbox claims a warm sandbox or restores one, and returns once it takes commands.
//
// POST /warren/v1/sandboxes, 201.
func (c *Client) CreateSandbox(ctx context.Context, req CreateSandboxRequest) (Sandbox, error) {
	r := at("sandboxes")
	if len(c.endpoints) > 1 {
		r.idempotencyKey = rand.Text()
	}
	return call[Sandbox](ctx, c, http.MethodPost, r, req)
}

// Sandbox returns one sandbox, in any state. A deleted one is ErrNotFound.
//
// GET /warren/v1/sandboxes/{id}, 200.
func (c *Client) Sandbox(ctx context.Context, id string) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodGet, at("sandboxes", id), nil)
}

// TimeoutRequest is the argument of [Client.SetTimeout].
type TimeoutRequest struct {
	// TimeoutSeconds is the time from now until the deadline.
	TimeoutSeconds int `json:"timeout_seconds"`
}

// SetTimeout moves a running sandbox's deadline, in either direction.
//
// POST /warren/v1/sandboxes/{id}/timeout, 200.
func (c *Client) SetTimeout(ctx context.Context, id string, req TimeoutRequest) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, at("sandboxes", id, "timeout"), req)
}

// SetEgress replaces a sandbox's own rules, so empty ones remove them. It returns once they hold. A
// paused sandbox gets them when it resumes.
//
// PUT /warren/v1/sandboxes/{id}/egress, 200.
func (c *Client) SetEgress(ctx context.Context, id string, rules Egress) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPut, at("sandboxes", id, "egress"), rules)
}

// DeleteSandbox deletes a sandbox for good, whatever its state.
//
// DELETE /warren/v1/sandboxes/{id}, 204.
func (c *Client) DeleteSandbox(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodDelete, at("sandboxes", id), nil, nil)
}

// PauseRequest is the argument of [Client.Pause].
type PauseRequest struct {
	// DiskOnly keeps no memory, so that the sandbox boots when it is resumed.
	DiskOnly bool `json:"disk_only,omitempty"`
	// WaitDurable returns only once the capture is in the store, which is the default. Set to false
	// in JSON, it returns once the capture is on the host's disk, unless the policy has it as true.
	WaitDurable bool `json:"wait_durable,omitempty"`
	// Quick sends wait_durable as false. The loss of the host can then undo the pause.
	Quick bool `json:"-"`
}

// Pause captures a running sandbox and gives back its CPU and memory. It returns once the capture
// is in the store. A sandbox that is not running is ErrConflict.
//
// POST /warren/v1/sandboxes/{id}/pause, 200.
func (c *Client) Pause(ctx context.Context, id string, req PauseRequest) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, at("sandboxes", id, "pause"), req)
}

// ResumeRequest is the argument of [Client.Resume].
type ResumeRequest struct {
	// TimeoutSeconds is the time until the deadline. Zero means 300.
	TimeoutSeconds int `json:"timeout_seconds,omitempty"`
	// DiskOnly drops the captured memory and boots from the disk.
	DiskOnly bool `json:"disk_only,omitempty"`
}

// Resume restores a paused sandbox, and returns once it takes commands. For a running one it can
// only extend the deadline.
//
// POST /warren/v1/sandboxes/{id}/resume, 200.
func (c *Client) Resume(ctx context.Context, id string, req ResumeRequest) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, at("sandboxes", id, "resume"), req)
}

// ForkRequest is the argument of [Client.Fork].
type ForkRequest struct {
	// Count is the number of children, at most 100. Zero means 1.
	Count int `json:"count,omitempty"`
	// TimeoutSeconds is the time until each child's deadline. Zero means 300.
	TimeoutSeconds int `json:"timeout_seconds,omitempty"`
}

// ForkResult is the outcome for one child. Exactly one field is set.
type ForkResult struct {
	Sandbox *Sandbox `json:"sandbox,omitempty"`
	Error   *Error   `json:"error,omitempty"`
}

// Fork captures a running sandbox once, leaves it running, and starts children from the capture.
// Each child succeeds or fails by itself.
//
// POST /warren/v1/sandboxes/{id}/fork, 201 with a single [Page].
func (c *Client) Fork(ctx context.Context, id string, req ForkRequest) ([]ForkResult, error) {
	page, err := call[Page[ForkResult]](ctx, c, http.MethodPost, at("sandboxes", id, "fork"), req)
	return page.Items, err
}

// RollbackRequest is the argument of [Client.Rollback].
type RollbackRequest struct {
	// Snapshot is a snapshot's ID or name.
	Snapshot string `json:"snapshot"`
}

// Rollback replaces a sandbox's memory and disk with a snapshot's, and returns once it runs. The
// ID, the access token and the settings stay.
//
// POST /warren/v1/sandboxes/{id}/rollback, 200.
func (c *Client) Rollback(ctx context.Context, id string, req RollbackRequest) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodPost, at("sandboxes", id, "rollback"), req)
}

// AgentPort is the port on which every sandbox serves E2B's envd protocol.
const AgentPort = 49983

// Gateway returns the base URL and the headers with which an HTTP request reaches a port of the
// sandbox. The access token is included for AgentPort alone, so that no workload sees it. The
// other ports get the traffic token, if there is one. Of several endpoints, it gives the one that last answered.
func (c *Client) Gateway(sb Sandbox, port int) (baseURL string, header http.Header) {
	header = http.Header{}
	header.Set("E2b-Sandbox-Id", sb.ID)
	header.Set("E2b-Sandbox-Port", strconv.Itoa(port))
	if port == AgentPort {
		header.Set("X-Access-Token", sb.AccessToken)
	} else if sb.TrafficToken != "" {
		header.Set("E2b-Traffic-Access-Token", sb.TrafficToken)
	}
	return c.endpoint(), header
}
