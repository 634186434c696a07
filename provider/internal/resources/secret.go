package resources

import (
	"context"
	"regexp"

	"github.com/hashicorp/terraform-plugin-framework-validators/mapvalidator"
	"github.com/hashicorp/terraform-plugin-framework-validators/setvalidator"
	"github.com/hashicorp/terraform-plugin-framework-validators/stringvalidator"
	"github.com/hashicorp/terraform-plugin-framework/path"
	"github.com/hashicorp/terraform-plugin-framework/resource"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema/planmodifier"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema/stringplanmodifier"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

type secretModel struct {
	Common
	Value        types.String `tfsdk:"value_wo"`
	ValueVersion types.Int64  `tfsdk:"value_wo_version"`
	Domains      types.Set    `tfsdk:"domains"`
	Headers      types.Set    `tfsdk:"headers"`
	Metadata     types.Map    `tfsdk:"metadata"`
	Placeholder  types.String `tfsdk:"placeholder"`
}

var headerName = stringvalidator.RegexMatches(regexp.MustCompile("^[A-Za-z0-9!#$%&'*+.^_`|~-]+$"), "must be the name of a header")

// NewSecret returns the resource warren_secret.
func NewSecret() resource.Resource {
	names := func(description string, entry validator.String, more ...validator.Set) schema.SetAttribute {
		return schema.SetAttribute{
			MarkdownDescription: description + " From 1 to 64 entries.", ElementType: types.StringType, Optional: true,
			Validators: append(more, setvalidator.SizeBetween(1, 64), setvalidator.NoNullValues(), setvalidator.ValueStringsAre(entry)),
		}
	}
	return &managed[secretModel, client.Secret]{
		kind: "secret",
		description: "A value that hosts put in the headers of sandboxes' requests, and that no sandbox sees. " +
			"The value is write-only, which needs Terraform or OpenTofu 1.11.",
		attributes: map[string]schema.Attribute{
			"name": fixedString("A unique name: 1 to 128 lowercase letters, digits, hyphens and underscores, not beginning with `sec_`.",
				stringvalidator.RegexMatches(regexp.MustCompile(`^[a-z0-9_-]{1,128}$`), "must be 1 to 128 lowercase letters, digits, hyphens and underscores")),
			"value_wo": schema.StringAttribute{
				MarkdownDescription: "The value, with no line break. It is in neither the plan nor the state, so Terraform does not see it change. Every update sends it.",
				Required:            true,
				Sensitive:           true,
				WriteOnly:           true,
				Validators:          []validator.String{stringvalidator.LengthAtLeast(1)},
			},
			"value_wo_version": schema.Int64Attribute{MarkdownDescription: "Change this to send `value_wo` again. Running sandboxes get the new value.", Optional: true},
			"domains": names("The only domains to which the secret is sent, such as `example.com` and `*.example.com`. "+
				"Without them, any key of the team can send it anywhere, and so read it.", domain),
			"headers": names("The only headers that may carry a secret that has `domains`. The default is `Authorization`, `X-Api-Key`, `Api-Key` and `X-Goog-Api-Key`.",
				headerName, setvalidator.AlsoRequires(path.MatchRoot("domains"))),
			"metadata": schema.MapAttribute{
				MarkdownDescription: "Labels, which are not secret. At most 32.", ElementType: types.StringType, Optional: true,
				Validators: []validator.Map{mapvalidator.SizeAtMost(32), mapvalidator.NoNullValues()},
			},
			"placeholder": schema.StringAttribute{
				MarkdownDescription: "The text that stands for the secret in a header's value.",
				Computed:            true,
				PlanModifiers:       []planmodifier.String{stringplanmodifier.UseStateForUnknown()},
			},
		},
		writeOnly: func(plan *secretModel, config secretModel) { plan.Value = config.Value },
		create: func(ctx context.Context, c *client.Client, m secretModel) (client.Secret, error) {
			return c.CreateSecret(ctx, client.SecretSpec{
				Name: m.Name.ValueString(), Value: m.Value.ValueString(), Metadata: mapOf(m.Metadata), Domains: stringsOf(m.Domains), Headers: stringsOf(m.Headers),
			})
		},
		update: func(ctx context.Context, c *client.Client, m secretModel) (client.Secret, error) {
			// An empty list clears a field, and a nil one would keep it.
			return c.UpdateSecret(ctx, m.ID.ValueString(), client.SecretChange{
				Value: m.Value.ValueString(), Metadata: mapOf(m.Metadata),
				Domains: append([]string{}, stringsOf(m.Domains)...), Headers: append([]string{}, stringsOf(m.Headers)...),
			})
		},
		read:   (*client.Client).Secret,
		delete: (*client.Client).DeleteSecret,
	}
}

func (m secretModel) from(s client.Secret) secretModel {
	m.ID, m.Name, m.Value, m.Placeholder = types.StringValue(s.ID), types.StringValue(s.Name), types.StringNull(), types.StringValue(s.Placeholder)
	m.Domains, m.Headers, m.Metadata = optionalSet(m.Domains, s.Domains), optionalSet(m.Headers, s.Headers), optionalMap(m.Metadata, s.Metadata)
	return m
}
