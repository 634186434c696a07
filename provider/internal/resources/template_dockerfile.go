package resources

import (
	"context"
	"maps"

	"github.com/hashicorp/terraform-plugin-framework-validators/mapvalidator"
	"github.com/hashicorp/terraform-plugin-framework-validators/stringvalidator"
	"github.com/hashicorp/terraform-plugin-framework/path"
	"github.com/hashicorp/terraform-plugin-framework/resource"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/buildcontext"
)

// DockerfileModel is the part of a template that a Dockerfile needs. The framework reads only
// exported fields, embedded ones included.
type DockerfileModel struct {
	Dockerfile types.String `tfsdk:"dockerfile"`
	// Context is a path on this machine, which the server never learns.
	Context     types.String `tfsdk:"context"`
	ContextHash types.String `tfsdk:"context_hash"`
	Target      types.String `tfsdk:"target"`
	BuildArgs   types.Map    `tfsdk:"build_args"`
}

func withDockerfile(attributes map[string]schema.Attribute) map[string]schema.Attribute {
	dockerfile := path.MatchRoot("dockerfile")
	needsDockerfile := []validator.String{stringvalidator.LengthAtLeast(1), stringvalidator.AlsoRequires(dockerfile)}
	maps.Copy(attributes, map[string]schema.Attribute{
		"dockerfile": schema.StringAttribute{
			MarkdownDescription: "The text of a Dockerfile, such as `file(\"app/Dockerfile\")`, to build in place of a parent. " +
				"`env` and `run` apply after it. Steps that have not changed come from the cache.",
			Optional: true,
			Validators: []validator.String{
				stringvalidator.LengthBetween(1, 256<<10), stringvalidator.ConflictsWith(path.MatchRoot("from_template"), path.MatchRoot("image")),
			},
		},
		"context": schema.StringAttribute{
			MarkdownDescription: "The directory that the Dockerfile copies from, less what its `.dockerignore` names. Terraform's state files " +
				"and `.terraform` are always left out. It is read during the plan, and a changed file builds the template again.",
			Optional:   true,
			Validators: needsDockerfile,
		},
		"context_hash": schema.StringAttribute{
			MarkdownDescription: "A digest of the names, modes and contents of the files in `context`.",
			Computed:            true,
		},
		"target": schema.StringAttribute{
			MarkdownDescription: "The Dockerfile's stage to build. Defaults to the last.",
			Optional:            true,
			Validators:          needsDockerfile,
		},
		"build_args": schema.MapAttribute{
			MarkdownDescription: "Values for the Dockerfile's `ARG` instructions. They are stored with the template, so they are no place for a secret.",
			ElementType:         types.StringType,
			Optional:            true,
			Validators:          []validator.Map{mapvalidator.NoNullValues(), mapvalidator.AlsoRequires(dockerfile)},
		},
	})
	return attributes
}

// planContext hashes the context, and plans a build if its files have changed.
func planContext(ctx context.Context, req resource.ModifyPlanRequest, resp *resource.ModifyPlanResponse) {
	var dir, dockerfile, hash, before types.String
	resp.Diagnostics.Append(req.Plan.GetAttribute(ctx, path.Root("context"), &dir)...)
	resp.Diagnostics.Append(req.Plan.GetAttribute(ctx, path.Root("dockerfile"), &dockerfile)...)
	if dir.IsUnknown() || !dir.IsNull() && dockerfile.IsUnknown() {
		hash = types.StringUnknown()
	} else if !dir.IsNull() {
		sum, err := hashContext(ctx, dir.ValueString(), dockerfile.ValueString())
		if err != nil {
			resp.Diagnostics.AddAttributeError(path.Root("context"), "Cannot read the context", err.Error())
			return
		}
		hash = types.StringValue(sum)
	}
	resp.Diagnostics.Append(resp.Plan.SetAttribute(ctx, path.Root("context_hash"), hash)...)
	if req.State.Raw.IsNull() {
		return
	}
	resp.Diagnostics.Append(req.State.GetAttribute(ctx, path.Root("context_hash"), &before)...)
	if !hash.Equal(before) {
		resp.Diagnostics.Append(resp.Plan.SetAttribute(ctx, path.Root("build_id"), types.StringUnknown())...)
	}
}

func hashContext(ctx context.Context, dir, dockerfile string) (string, error) {
	files, err := buildcontext.OpenFor(dir, dockerfile)
	if err != nil {
		return "", err
	}
	return files.Hash(ctx)
}

// complete adds the Dockerfile to a spec, and uploads the context as it was planned.
func (m DockerfileModel) complete(ctx context.Context, c *client.Client, spec client.TemplateSpec) (client.TemplateSpec, error) {
	spec.Dockerfile, spec.Target, spec.BuildArgs = m.Dockerfile.ValueString(), m.Target.ValueString(), mapOf(m.BuildArgs)
	if m.Context.IsNull() {
		return spec, nil
	}
	// Terraform plans again during the apply, with the directory known, so the hash is too.
	spec.Context = m.ContextHash.ValueString()
	files, err := buildcontext.OpenFor(m.Context.ValueString(), spec.Dockerfile)
	if err != nil {
		return spec, err
	}
	return spec, files.Upload(ctx, c, spec.Context)
}

func (m DockerfileModel) from(spec client.TemplateSpec) DockerfileModel {
	m.Dockerfile = optionalString(m.Dockerfile, spec.Dockerfile)
	m.ContextHash = optionalString(types.StringNull(), spec.Context)
	m.Target = optionalString(m.Target, spec.Target)
	m.BuildArgs = optionalMap(m.BuildArgs, spec.BuildArgs)
	return m
}
