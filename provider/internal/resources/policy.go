package resources

import (
	"cmp"
	"context"

	"github.com/hashicorp/terraform-plugin-framework-validators/int64validator"
	"github.com/hashicorp/terraform-plugin-framework-validators/stringvalidator"
	"github.com/hashicorp/terraform-plugin-framework/resource"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema/stringdefault"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

const defaultOnHostLoss = "end"

type policyModel struct {
	Common
	Interval       types.String `tfsdk:"interval"`
	KeepLast       types.Int64  `tfsdk:"keep_last"`
	MaxAge         types.String `tfsdk:"max_age"`
	PauseAfterIdle types.String `tfsdk:"pause_after_idle"`
	WaitDurable    types.Bool   `tfsdk:"wait_durable"`
	OnHostLoss     types.String `tfsdk:"on_host_loss"`
}

// NewSnapshotPolicy returns the resource warren_snapshot_policy.
func NewSnapshotPolicy() resource.Resource {
	return &managed[policyModel, client.SnapshotPolicy]{
		kind: "snapshot_policy",
		description: "Says when the sandboxes of a pool are captured, and how long those snapshots are kept. " +
			"A rule that is left out is off. A policy prunes only the snapshots that it took.",
		attributes: map[string]schema.Attribute{
			"interval": durationAttribute("The time between snapshots of a running sandbox."),
			"keep_last": schema.Int64Attribute{
				MarkdownDescription: "How many of its newest snapshots each sandbox keeps.",
				Optional:            true,
				Validators:          []validator.Int64{int64validator.AtLeast(1)},
			},
			"max_age":          durationAttribute("How long a snapshot is kept."),
			"pause_after_idle": durationAttribute("Pauses a sandbox that has had no open request for this long."),
			"wait_durable": schema.BoolAttribute{
				MarkdownDescription: "Whether a pause is answered only once its capture is in the store, where it survives the host. " +
					"Left out, a pause waits unless its call says not to. With `true` every pause waits. " +
					"With `false` only those wait that ask to, and the loss of the host can undo the others.",
				Optional: true,
			},
			"on_host_loss": schema.StringAttribute{
				MarkdownDescription: "What becomes of a sandbox whose host is lost: `end`, the default, or `restore`, which brings it back " +
					"on another host from its last durable snapshot. With `restore`, a host that cannot reach the control plane freezes the sandbox.",
				Optional:   true,
				Computed:   true,
				Default:    stringdefault.StaticString(defaultOnHostLoss),
				Validators: []validator.String{stringvalidator.OneOf("end", "restore")},
			},
		},
		create: func(ctx context.Context, c *client.Client, m policyModel) (client.SnapshotPolicy, error) {
			return c.CreateSnapshotPolicy(ctx, m.spec())
		},
		update: func(ctx context.Context, c *client.Client, m policyModel) (client.SnapshotPolicy, error) {
			return c.UpdateSnapshotPolicy(ctx, m.ID.ValueString(), m.spec())
		},
		read:   (*client.Client).SnapshotPolicy,
		delete: (*client.Client).DeleteSnapshotPolicy,
	}
}

func (m policyModel) spec() client.SnapshotPolicySpec {
	return client.SnapshotPolicySpec{
		Name:           m.Name.ValueString(),
		Interval:       m.Interval.ValueString(),
		KeepLast:       int(m.KeepLast.ValueInt64()),
		MaxAge:         m.MaxAge.ValueString(),
		PauseAfterIdle: m.PauseAfterIdle.ValueString(),
		WaitDurable:    m.WaitDurable.ValueBool(),
		QuickPause:     m.WaitDurable.Equal(types.BoolValue(false)),
		OnHostLoss:     m.OnHostLoss.ValueString(),
	}
}

func (m policyModel) from(p client.SnapshotPolicy) policyModel {
	m.ID = types.StringValue(p.ID)
	m.Name = types.StringValue(p.Spec.Name)
	m.Interval = optionalString(m.Interval, p.Spec.Interval)
	m.KeepLast = optionalInt(m.KeepLast, p.Spec.KeepLast)
	m.MaxAge = optionalString(m.MaxAge, p.Spec.MaxAge)
	m.PauseAfterIdle = optionalString(m.PauseAfterIdle, p.Spec.PauseAfterIdle)
	if m.WaitDurable = types.BoolNull(); p.Spec.WaitDurable || p.Spec.QuickPause {
		m.WaitDurable = types.BoolValue(p.Spec.WaitDurable)
	}
	m.OnHostLoss = types.StringValue(cmp.Or(p.Spec.OnHostLoss, defaultOnHostLoss))
	return m
}
