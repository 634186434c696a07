package resources

import (
	"context"

	"github.com/hashicorp/terraform-plugin-framework-validators/int64validator"
	"github.com/hashicorp/terraform-plugin-framework/resource"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema/planmodifier"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema/stringplanmodifier"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

type teamModel struct {
	Common
	MaxSandboxes       types.Int64 `tfsdk:"max_sandboxes"`
	MaxCPUCount        types.Int64 `tfsdk:"max_cpu_count"`
	MaxMemoryMB        types.Int64 `tfsdk:"max_memory_mb"`
	MaxPausedSandboxes types.Int64 `tfsdk:"max_paused_sandboxes"`
	MaxSnapshots       types.Int64 `tfsdk:"max_snapshots"`
	MaxTemplates       types.Int64 `tfsdk:"max_templates"`
	MaxDiskMB          types.Int64 `tfsdk:"max_disk_mb"`
}

// fixedString is a required attribute whose change replaces the resource.
func fixedString(description string, validators ...validator.String) schema.StringAttribute {
	return schema.StringAttribute{
		MarkdownDescription: description,
		Required:            true,
		Validators:          validators,
		PlanModifiers:       []planmodifier.String{stringplanmodifier.RequiresReplace()},
	}
}

// NewTeam returns the resource warren_team.
func NewTeam() resource.Resource {
	limit := func(what string) schema.Attribute {
		return schema.Int64Attribute{
			MarkdownDescription: "The most " + what + ". By default there is no limit.",
			Optional:            true,
			Validators:          []validator.Int64{int64validator.AtLeast(1)},
		}
	}
	return &managed[teamModel, client.Team]{
		kind: "team",
		description: "A team, with its quota. It needs an admin key of the team `default`. " +
			"A team can be destroyed once it has nothing left but keys, secrets and registry credentials, which go with it.",
		attributes: map[string]schema.Attribute{
			"name":                 fixedString("A unique name: "+nameRule+". Changing it replaces the team.", validName),
			"max_sandboxes":        limit("running sandboxes"),
			"max_cpu_count":        limit("CPUs of running sandboxes"),
			"max_memory_mb":        limit("MiB of memory of running sandboxes"),
			"max_paused_sandboxes": limit("paused sandboxes"),
			"max_snapshots":        limit("snapshots, without those that policies take"),
			"max_templates":        limit("templates"),
			"max_disk_mb":          limit("MiB of disk, which adds up the configured sizes of sandboxes, snapshots, templates and volumes"),
		},
		create: func(ctx context.Context, c *client.Client, m teamModel) (client.Team, error) {
			return c.CreateTeam(ctx, m.spec())
		},
		update: func(ctx context.Context, c *client.Client, m teamModel) (client.Team, error) {
			return c.UpdateTeam(ctx, m.ID.ValueString(), m.spec())
		},
		read:   (*client.Client).Team,
		delete: (*client.Client).DeleteTeam,
	}
}

func (m teamModel) spec() client.TeamSpec {
	return client.TeamSpec{Name: m.Name.ValueString(), Quota: client.Resources{
		Sandboxes:       int(m.MaxSandboxes.ValueInt64()),
		CPUCount:        int(m.MaxCPUCount.ValueInt64()),
		MemoryMB:        int(m.MaxMemoryMB.ValueInt64()),
		PausedSandboxes: int(m.MaxPausedSandboxes.ValueInt64()),
		Snapshots:       int(m.MaxSnapshots.ValueInt64()),
		Templates:       int(m.MaxTemplates.ValueInt64()),
		DiskMB:          int(m.MaxDiskMB.ValueInt64()),
	}}
}

func (m teamModel) from(t client.Team) teamModel {
	q := t.Spec.Quota
	m.ID, m.Name = types.StringValue(t.Spec.Name), types.StringValue(t.Spec.Name)
	m.MaxSandboxes = optionalInt(m.MaxSandboxes, q.Sandboxes)
	m.MaxCPUCount = optionalInt(m.MaxCPUCount, q.CPUCount)
	m.MaxMemoryMB = optionalInt(m.MaxMemoryMB, q.MemoryMB)
	m.MaxPausedSandboxes = optionalInt(m.MaxPausedSandboxes, q.PausedSandboxes)
	m.MaxSnapshots = optionalInt(m.MaxSnapshots, q.Snapshots)
	m.MaxTemplates = optionalInt(m.MaxTemplates, q.Templates)
	m.MaxDiskMB = optionalInt(m.MaxDiskMB, q.DiskMB)
	return m
}
