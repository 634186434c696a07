package resources

import (
	"context"

	"github.com/hashicorp/terraform-plugin-framework-validators/stringvalidator"
	"github.com/hashicorp/terraform-plugin-framework/resource"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema/planmodifier"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema/stringplanmodifier"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

const (
	keyRoleDescription = "`user` works with sandboxes, `operator` also declares templates and pools, and `admin` also manages keys."
	keyTeamDescription = "The team's name. Defaults to that of the provider's key. Only an admin of the team `default` may name another."
)

var validRole = stringvalidator.OneOf(string(client.RoleUser), string(client.RoleOperator), string(client.RoleAdmin))

type keyModel struct {
	Common
	Team   types.String `tfsdk:"team"`
	Role   types.String `tfsdk:"role"`
	Secret types.String `tfsdk:"secret"`
}

// NewAPIKey returns the resource warren_api_key.
func NewAPIKey() resource.Resource {
	return &managed[keyModel, client.Key]{
		kind: "api_key",
		description: "An API key. Any change replaces it, and destroying it revokes it. Its secret is stored in Terraform's state; " +
			"the ephemeral resource of the same name gives a key that is not.",
		attributes: map[string]schema.Attribute{
			"name": fixedString("A label for people: "+nameRule+".", validName),
			"role": fixedString(keyRoleDescription, validRole),
			"team": schema.StringAttribute{
				MarkdownDescription: keyTeamDescription,
				Optional:            true,
				Computed:            true,
				Validators:          []validator.String{validName},
				PlanModifiers:       []planmodifier.String{stringplanmodifier.UseStateForUnknown(), stringplanmodifier.RequiresReplace()},
			},
			"secret": schema.StringAttribute{
				MarkdownDescription: "The key itself. It is null after an import, since the cluster keeps only a hash.",
				Computed:            true,
				Sensitive:           true,
				PlanModifiers:       []planmodifier.String{stringplanmodifier.UseStateForUnknown()},
			},
		},
		create: func(ctx context.Context, c *client.Client, m keyModel) (client.Key, error) {
			return c.CreateKey(ctx, client.CreateKeyRequest{Team: m.Team.ValueString(), Name: m.Name.ValueString(), Role: client.Role(m.Role.ValueString())})
		},
		// Only the timeouts can change in place.
		update: func(ctx context.Context, c *client.Client, m keyModel) (client.Key, error) {
			return c.Key(ctx, m.ID.ValueString())
		},
		read:   (*client.Client).Key,
		delete: (*client.Client).RevokeKey,
	}
}

func (m keyModel) from(k client.Key) keyModel {
	m.ID, m.Name, m.Team, m.Role = types.StringValue(k.ID), types.StringValue(k.Name), types.StringValue(k.Team), types.StringValue(string(k.Role))
	if k.Secret != "" {
		m.Secret = types.StringValue(k.Secret)
	}
	return m
}
