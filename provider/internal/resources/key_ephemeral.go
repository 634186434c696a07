package resources

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/hashicorp/terraform-plugin-framework/ephemeral"
	"github.com/hashicorp/terraform-plugin-framework/ephemeral/schema"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

const defaultKeyTTL = "1h"

// NewEphemeralAPIKey returns the ephemeral resource warren_api_key.
func NewEphemeralAPIKey() ephemeral.EphemeralResource { return &ephemeralKey{} }

type ephemeralKey struct {
	client *client.Client
}

var _ interface {
	ephemeral.EphemeralResourceWithConfigure
	ephemeral.EphemeralResourceWithClose
} = (*ephemeralKey)(nil)

func (*ephemeralKey) Metadata(_ context.Context, req ephemeral.MetadataRequest, resp *ephemeral.MetadataResponse) {
	resp.TypeName = req.ProviderTypeName + "_api_key"
}

func (*ephemeralKey) Schema(_ context.Context, _ ephemeral.SchemaRequest, resp *ephemeral.SchemaResponse) {
	resp.Schema = schema.Schema{
		MarkdownDescription: "An API key for one run of Terraform, which is in neither the plan nor the state. It is revoked when the run ends. " +
			"Use it to configure a second provider that declares another team's templates and pools.",
		Attributes: map[string]schema.Attribute{
			"team": schema.StringAttribute{MarkdownDescription: keyTeamDescription, Optional: true, Validators: []validator.String{validName}},
			"role": schema.StringAttribute{MarkdownDescription: keyRoleDescription, Required: true, Validators: []validator.String{validRole}},
			"ttl": schema.StringAttribute{
				MarkdownDescription: "The time after which the key expires even if the run has not ended. Defaults to `" + defaultKeyTTL + "`.",
				Optional:            true,
				Validators:          []validator.String{duration{}},
			},
			"secret": schema.StringAttribute{MarkdownDescription: "The key itself.", Computed: true, Sensitive: true},
		},
	}
}

func (e *ephemeralKey) Configure(_ context.Context, req ephemeral.ConfigureRequest, _ *ephemeral.ConfigureResponse) {
	e.client, _ = req.ProviderData.(*client.Client)
}

func (e *ephemeralKey) Open(ctx context.Context, req ephemeral.OpenRequest, resp *ephemeral.OpenResponse) {
	var m struct {
		Team   types.String `tfsdk:"team"`
		Role   types.String `tfsdk:"role"`
		TTL    types.String `tfsdk:"ttl"`
		Secret types.String `tfsdk:"secret"`
	}
	if resp.Diagnostics.Append(req.Config.Get(ctx, &m)...); resp.Diagnostics.HasError() {
		return
	}
	call, cancel := context.WithTimeout(ctx, defaultTimeout)
	defer cancel()
	ttl, _ := time.ParseDuration(cmp.Or(m.TTL.ValueString(), defaultKeyTTL)) // it has been validated
	key, err := client.Key{}, errNoClient
	if e.client != nil {
		key, err = e.client.CreateKey(call, client.CreateKeyRequest{
			Team: m.Team.ValueString(), Name: "terraform", Role: client.Role(m.Role.ValueString()), TTLSeconds: int(ttl.Seconds()),
		})
	}
	if err != nil {
		resp.Diagnostics.AddError("Cannot make an API key", err.Error())
		return
	}
	m.Secret = types.StringValue(key.Secret)
	id, _ := json.Marshal(key.ID) // a string always encodes
	resp.Diagnostics.Append(resp.Private.SetKey(ctx, "id", id)...)
	resp.Diagnostics.Append(resp.Result.Set(ctx, m)...)
}

func (e *ephemeralKey) Close(ctx context.Context, req ephemeral.CloseRequest, resp *ephemeral.CloseResponse) {
	var id string
	if data, _ := req.Private.GetKey(ctx, "id"); json.Unmarshal(data, &id) != nil || e.client == nil {
		return // none was made
	}
	call, cancel := context.WithTimeout(ctx, defaultTimeout)
	defer cancel()
	if err := e.client.RevokeKey(call, id); err != nil && !errors.Is(err, client.ErrNotFound) {
		resp.Diagnostics.AddWarning("Cannot revoke API key "+id, err.Error()+"\n\nIt stays valid until its ttl is over.")
	}
}
