package resources

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/hashicorp/terraform-plugin-framework-validators/int64validator"
	"github.com/hashicorp/terraform-plugin-framework-validators/listvalidator"
	"github.com/hashicorp/terraform-plugin-framework-validators/mapvalidator"
	"github.com/hashicorp/terraform-plugin-framework-validators/stringvalidator"
	"github.com/hashicorp/terraform-plugin-framework/path"
	"github.com/hashicorp/terraform-plugin-framework/resource"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

const (
	buildTimeout = 30 * time.Minute
	// undoTimeout bounds the removal of a template whose first build failed or was interrupted.
	undoTimeout = 30 * time.Second
)

type templateModel struct {
	Common
	DockerfileModel
	RateLimitsModel
	FromTemplate types.String `tfsdk:"from_template"`
	Image        types.String `tfsdk:"image"`
	CPUCount     types.Int64  `tfsdk:"cpu_count"`
	MemoryMB     types.Int64  `tfsdk:"memory_mb"`
	DiskMB       types.Int64  `tfsdk:"disk_mb"`
	Env          types.Map    `tfsdk:"env"`
	Run          types.List   `tfsdk:"run"`
	Init         types.String `tfsdk:"init"`
	StartCommand types.String `tfsdk:"start_command"`
	ReadyCommand types.String `tfsdk:"ready_command"`
	Entrypoint   types.Bool   `tfsdk:"entrypoint"`
	Drives       types.List   `tfsdk:"drives"`
	// BuildID is null if the other fields describe no build that succeeded.
	BuildID types.String `tfsdk:"build_id"`
}

type template struct {
	managed[templateModel, client.Template]
}

var _ resource.ResourceWithModifyPlan = (*template)(nil)

// NewTemplate returns the resource warren_template.
func NewTemplate() resource.Resource {
	return &template{managed[templateModel, client.Template]{
		kind: "template",
		description: "A machine that is booted once, prepared and captured. Every sandbox of the template is a restore of that capture, " +
			"with its files and running processes.\n\n" +
			"A change to anything but `name` builds the template again under the same ID. Sandboxes start from the old build until " +
			"the new one is ready. If a step fails, the apply fails with the step's output: a new template is removed, and an " +
			"existing one keeps its old build.",
		attributes:   withRateLimits("Defaults to the parent's, or no limit.", withDockerfile(templateAttributes())),
		writeTimeout: buildTimeout,
		create:       createTemplate,
		update:       updateTemplate,
		read:         (*client.Client).Template,
		delete:       (*client.Client).DeleteTemplate,
	}}
}

func templateAttributes() map[string]schema.Attribute {
	size := func(description string, least, most int64) schema.Attribute {
		return schema.Int64Attribute{
			MarkdownDescription: fmt.Sprintf("%s From %d to %d. Defaults to the parent's.", description, least, most),
			Optional:            true,
			Validators:          []validator.Int64{int64validator.Between(least, most)},
		}
	}
	variableName := stringvalidator.RegexMatches(regexp.MustCompile(`^[^=\x00]+$`), `must not be empty or hold "="`)
	return map[string]schema.Attribute{
		"from_template": schema.StringAttribute{
			MarkdownDescription: "The name or ID of the parent, whose disk the build starts with. Defaults to `base`. " +
				"A new build of the parent does not reach this template; to follow it, put the parent's `build_id` in `env`.",
			Optional: true,
		},
		"image": schema.StringAttribute{
			MarkdownDescription: "An OCI image to start with in place of a parent, such as `python:3.12`. Each build asks the registry " +
				"what the tag means, but a tag that has moved plans no change: name a digest to follow it. " +
				"A private registry needs `warren_registry_credentials` or `warren registry login` first.",
			Optional:   true,
			Validators: []validator.String{stringvalidator.LengthBetween(1, 512), stringvalidator.ConflictsWith(path.MatchRoot("from_template"))},
		},
		"cpu_count": size("The number of virtual CPUs.", 1, 32),
		"memory_mb": size("The memory, in MiB.", 128, 1<<20),
		"disk_mb":   size("The size of the disk in MiB, no less than the parent's.", 1, 1<<20),
		"env": schema.MapAttribute{
			MarkdownDescription: "Variables added to the parent's. The build's steps and every command in a sandbox see them.",
			ElementType:         types.StringType,
			Optional:            true,
			Validators:          []validator.Map{mapvalidator.NoNullValues(), mapvalidator.KeysAre(variableName)},
		},
		"run": schema.ListAttribute{
			MarkdownDescription: "Up to 256 shell commands, run in order as the default user, who has passwordless `sudo` in `base`.",
			ElementType:         types.StringType,
			Optional:            true,
			Validators: []validator.List{
				listvalidator.SizeAtMost(256), listvalidator.NoNullValues(), listvalidator.ValueStringsAre(stringvalidator.LengthAtLeast(1)),
			},
		},
		"init": schema.StringAttribute{
			MarkdownDescription: "`systemd` runs the image's systemd, with its enabled units, after `run` and before `start_command`. " +
				"`auto` does so if the image has systemd, and `none` does not. The default is the parent's, or else `none`.",
			Optional:   true,
			Validators: []validator.String{stringvalidator.OneOf("systemd", "auto", "none")},
		},
		"start_command": schema.StringAttribute{
			MarkdownDescription: "A shell command that is started after `run` and left running in the capture, and so in every sandbox.",
			Optional:            true,
		},
		"ready_command": schema.StringAttribute{
			MarkdownDescription: "A shell command that is repeated until it succeeds, for up to ten minutes. Then the capture is taken.",
			Optional:            true,
		},
		"entrypoint": schema.BoolAttribute{
			MarkdownDescription: "Whether each sandbox runs the `ENTRYPOINT` and `CMD` of the image or the Dockerfile when it is created, with its own variables. A child of such a template does too.",
			Optional:            true,
		},
		"drives": drivesAttribute(),
		"build_id": schema.StringAttribute{
			MarkdownDescription: "The build that sandboxes start from.",
			Computed:            true,
		},
	}
}

// ModifyPlan plans a build for a template that has none to match its state, or whose context has changed.
func (*template) ModifyPlan(ctx context.Context, req resource.ModifyPlanRequest, resp *resource.ModifyPlanResponse) {
	if req.Plan.Raw.IsNull() {
		return
	}
	if planContext(ctx, req, resp); req.State.Raw.IsNull() {
		return
	}
	var build types.String
	resp.Diagnostics.Append(req.State.GetAttribute(ctx, path.Root("build_id"), &build)...)
	if build.IsNull() {
		resp.Diagnostics.Append(resp.Plan.SetAttribute(ctx, path.Root("build_id"), types.StringUnknown())...)
	}
}

func createTemplate(ctx context.Context, c *client.Client, m templateModel) (client.Template, error) {
	spec, err := m.complete(ctx, c, m.spec())
	if err != nil {
		return client.Template{}, err
	}
	t, err := c.CreateTemplate(ctx, spec)
	if err != nil {
		return t, err
	}
	if t, err = awaitBuild(ctx, c, t); err == nil {
		return t, nil
	}
	undo, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
	defer cancel()
	if undoErr := c.DeleteTemplate(undo, t.ID); undoErr != nil && !errors.Is(undoErr, client.ErrNotFound) {
		return t, leftBehind[client.Template]{fmt.Errorf("%w\n\nThe template could not be removed again: %s", err, undoErr.Error()), t}
	}
	return t, err
}

func updateTemplate(ctx context.Context, c *client.Client, m templateModel) (client.Template, error) {
	spec, err := m.complete(ctx, c, m.spec())
	if err != nil {
		return client.Template{}, err
	}
	t, err := c.UpdateTemplate(ctx, m.ID.ValueString(), spec)
	if err != nil {
		return t, err
	}
	return awaitBuild(ctx, c, t)
}

// awaitBuild returns t as it is once its build has succeeded, or unchanged with an error.
func awaitBuild(ctx context.Context, c *client.Client, t client.Template) (client.Template, error) {
	build, err := c.WaitBuild(ctx, t.ID, t.Build.ID)
	if err != nil {
		return t, fmt.Errorf("wait for the build: %w", err)
	}
	if build.Status != client.BuildReady {
		// Terraform wraps a diagnostic's lines unless they are indented.
		return t, fmt.Errorf("the build failed:\n\n  %s", strings.ReplaceAll(strings.TrimSpace(build.Failure), "\n", "\n  "))
	}
	t.Build, t.ActiveBuildID = build, build.ID
	return t, nil
}

// spec expects what an apply's plan holds: no unknown or null element.
func (m templateModel) spec() client.TemplateSpec {
	return client.TemplateSpec{
		Name:         m.Name.ValueString(),
		FromTemplate: m.FromTemplate.ValueString(),
		Image:        m.Image.ValueString(),
		CPUCount:     int(m.CPUCount.ValueInt64()),
		MemoryMB:     int(m.MemoryMB.ValueInt64()),
		DiskMB:       int(m.DiskMB.ValueInt64()),
		Env:          mapOf(m.Env),
		Run:          stringsOf(m.Run),
		Init:         m.Init.ValueString(),
		StartCommand: m.StartCommand.ValueString(),
		ReadyCommand: m.ReadyCommand.ValueString(),
		Entrypoint:   m.Entrypoint.ValueBool(),
		RateLimits:   m.rateLimits(),
		Drives:       drivesSpec(m.Drives),
	}
}

func (m templateModel) from(t client.Template) templateModel {
	m.ID = types.StringValue(t.ID)
	m.Name = types.StringValue(t.Spec.Name)
	switch {
	case t.Build.Status != client.BuildRunning && t.ActiveBuildID != "":
		// After a failed update the spec is the active build's again.
		m.BuildID = types.StringValue(t.ActiveBuildID)
	case m.BuildID.Equal(types.StringValue(t.ActiveBuildID)):
		// The spec is of a build that is under way. The state still says what sandboxes get.
		return m
	default:
		m.BuildID = types.StringNull()
	}
	m.DockerfileModel = m.DockerfileModel.from(t.Spec)
	m.RateLimitsModel = m.RateLimitsModel.from(t.Spec.RateLimits)
	m.FromTemplate = optionalString(m.FromTemplate, t.Spec.FromTemplate)
	m.Image = optionalString(m.Image, t.Spec.Image)
	m.CPUCount = optionalInt(m.CPUCount, t.Spec.CPUCount)
	m.MemoryMB = optionalInt(m.MemoryMB, t.Spec.MemoryMB)
	m.DiskMB = optionalInt(m.DiskMB, t.Spec.DiskMB)
	m.Env = optionalMap(m.Env, t.Spec.Env)
	m.Entrypoint = optionalBool(m.Entrypoint, t.Spec.Entrypoint)
	m.Drives = optionalDrives(m.Drives, t.Spec.Drives)
	m.Run = optionalList(m.Run, t.Spec.Run)
	m.Init = optionalString(m.Init, t.Spec.Init)
	m.StartCommand = optionalString(m.StartCommand, t.Spec.StartCommand)
	m.ReadyCommand = optionalString(m.ReadyCommand, t.Spec.ReadyCommand)
	return m
}
