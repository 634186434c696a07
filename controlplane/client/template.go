package client

import (
	"context"
	"net/http"
	"time"
)

// TemplateSpec declares a template. A zero value inherits from the parent.
type TemplateSpec struct {
	Name string `json:"name"`
	// FromTemplate is the parent's ID or name. Empty means "base".
	FromTemplate string `json:"from_template,omitempty"`
	// Image is an OCI image's reference, which takes the parent's place. Each build resolves it anew.
	Image string `json:"image,omitempty"`
	// RegistryCredentials take the place of the team's for this one build of Image. They are never
	// stored or returned.
	RegistryCredentials *RegistryCredentials `json:"registry_credentials,omitempty"`
	CPUCount            int                  `json:"cpu_count,omitempty"`
	MemoryMB            int                  `json:"memory_mb,omitempty"`
	// DiskMB cannot be less than the parent's.
	DiskMB int `json:"disk_mb,omitempty"`
	// Env is added to the parent's variables.
	Env map[string]string `json:"env,omitempty"`
	// Run holds shell commands, run in order on the parent's disk.
	Run []string `json:"run,omitempty"`
	// Init is "systemd" to run the image's systemd, with its enabled units, after Run and before StartCommand. "auto" does so
	// if the image has systemd, and "none" does not, whatever the parent does.
	Init string `json:"init,omitempty"`
	// StartCommand is left running in the capture, and so in every sandbox.
	StartCommand string `json:"start_command,omitempty"`
	// ReadyCommand is repeated until it succeeds, and then the capture is taken.
	ReadyCommand string `json:"ready_command,omitempty"`
	// Entrypoint makes each sandbox run the ENTRYPOINT and CMD; see [CreateSandboxRequest].
	Entrypoint bool `json:"entrypoint,omitempty"`
	// Drives are added to the parent's, and replace one at the same path. The limit is four in all.
	Drives []Drive `json:"drives,omitempty"`
	// RateLimits bind each sandbox, and all that descends from it. They do not bind the build.
	RateLimits

	// Dockerfile is the text of one, which takes the parent's place. Env and Run apply after it.
	Dockerfile string `json:"dockerfile,omitempty"`
	// Context is the name of the upload that the Dockerfile copies from; see [Client.Upload].
	Context string `json:"context,omitempty"`
	// Target is the stage to build. Empty means the last.
	Target    string            `json:"target,omitempty"`
	BuildArgs map[string]string `json:"build_args,omitempty"`
}

// TemplateSettings are a template's values after inheritance.
type TemplateSettings struct {
	CPUCount     int               `json:"cpu_count"`
	MemoryMB     int               `json:"memory_mb"`
	DiskMB       int               `json:"disk_mb"`
	Env          map[string]string `json:"env,omitempty"`
	Init         string            `json:"init,omitempty"`
	StartCommand string            `json:"start_command,omitempty"`
	ReadyCommand string            `json:"ready_command,omitempty"`
	Entrypoint   bool              `json:"entrypoint,omitempty"`
	RateLimits
	// Drives leaves out any that come from a snapshot among the ancestors.
	Drives []Drive `json:"drives,omitempty"`
}

// Template is a machine that was booted once and captured.
type Template struct {
	ID string `json:"id"`
	// Spec is the last one that the server accepted, exactly as given. If its build fails and an
	// earlier one is active, Spec is that build's again.
	Spec TemplateSpec `json:"spec"`
	// Effective is what Spec comes to.
	Effective TemplateSettings `json:"effective"`
	// Build is the latest build, without its log.
	Build Build `json:"build"`
	// ActiveBuildID is the last build that succeeded, which sandboxes start from, and CaptureID is
	// its result. Both are empty until one has.
	ActiveBuildID string    `json:"active_build_id,omitempty"`
	CaptureID     string    `json:"capture_id,omitempty"`
	CreatedAt     time.Time `json:"created_at"`
	UpdatedAt     time.Time `json:"updated_at"`
	// Tags describes each tag other than the default as a template of its own, named "NAME:TAG". Only
	// a read or a listing has them.
	Tags []Template `json:"tags,omitempty"`
}

// BuildStatus says how far a build is.
type BuildStatus string

// The statuses of a build.
const (
	BuildRunning BuildStatus = "building" // or waiting for a host or for its parent
	BuildReady   BuildStatus = "ready"
	BuildFailed  BuildStatus = "failed"
	BuildNone    BuildStatus = "none" // of a template that has only builds with tags, or none yet
)

// Build is one attempt to make a template's capture.
type Build struct {
	ID         string      `json:"build_id"`
	TemplateID string      `json:"template_id"`
	Status     BuildStatus `json:"status"`
	// Failure names the step that failed and holds the end of its output.
	Failure string `json:"failure,omitempty"`
	// Log is the end of all steps' output.
	Log        string    `json:"log,omitempty"`
	StartedAt  time.Time `json:"started_at"`
	FinishedAt time.Time `json:"finished_at,omitzero"`
}

// CreateTemplate records a template and begins its build; see [Client.WaitBuild]. A name that is
// taken is ErrConflict, and an unknown parent is ErrNotFound.
//
// POST /warren/v1/templates, 202.
func (c *Client) CreateTemplate(ctx context.Context, spec TemplateSpec) (Template, error) {
	return call[Template](ctx, c, http.MethodPost, at("templates"), spec)
}

// Template returns one template.
//
// GET /warren/v1/templates/{ref}, 200.
func (c *Client) Template(ctx context.Context, ref string) (Template, error) {
	return call[Template](ctx, c, http.MethodGet, at("templates", ref), nil)
}

// Templates returns all templates, by name.
//
// GET /warren/v1/templates, 200 with a [Page].
func (c *Client) Templates(ctx context.Context) ([]Template, error) {
	return list[Template](ctx, c, at("templates"))
}

// UpdateTemplate replaces the spec. It begins a build unless only the name has changed and the
// last build did not fail. Sandboxes start from the active build until the new one is ready.
//
// PUT /warren/v1/templates/{ref}, 200.
func (c *Client) UpdateTemplate(ctx context.Context, ref string, spec TemplateSpec) (Template, error) {
	return call[Template](ctx, c, http.MethodPut, at("templates", ref), spec)
}

// DeleteTemplate deletes a template and abandons its build. Its sandboxes live on. Deleting "base",
// or a template that a pool uses, is ErrConflict.
//
// DELETE /warren/v1/templates/{ref}, 204.
func (c *Client) DeleteTemplate(ctx context.Context, ref string) error {
	return c.do(ctx, http.MethodDelete, at("templates", ref), nil, nil)
}

// Build returns a template's latest or active build, with its log. Older ones may be ErrNotFound.
//
// GET /warren/v1/templates/{ref}/builds/{id}, 200.
func (c *Client) Build(ctx context.Context, templateRef, buildID string) (Build, error) {
	return call[Build](ctx, c, http.MethodGet, at("templates", templateRef, "builds", buildID), nil)
}

// WaitBuild returns the build once it has finished. A build that failed is not an error of the
// call: check its Status.
//
// GET /warren/v1/templates/{ref}/builds/{id}?wait=30, 200. The server holds the request until the
// build finishes or that many seconds have passed, and WaitBuild then asks again.
func (c *Client) WaitBuild(ctx context.Context, templateRef, buildID string) (Build, error) {
	r := at("templates", templateRef, "builds", buildID).with("wait", "30")
	for {
		// A server that is shutting down answers at once, and must not be asked in a tight loop.
		earliest := time.After(250 * time.Millisecond)
		b, err := call[Build](ctx, c, http.MethodGet, r, nil)
		if err != nil || b.Status != BuildRunning {
			return b, err
		}
		select {
		case <-earliest:
		case <-ctx.Done():
			return b, ctx.Err()
		}
	}
}
