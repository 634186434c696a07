// Package provider is Warren's Terraform provider. It knows a cluster only through its client.
package provider

import (
	"context"

	"github.com/hashicorp/terraform-plugin-framework/datasource"
	"github.com/hashicorp/terraform-plugin-framework/diag"
	"github.com/hashicorp/terraform-plugin-framework/ephemeral"
	"github.com/hashicorp/terraform-plugin-framework/path"
	"github.com/hashicorp/terraform-plugin-framework/provider"
	"github.com/hashicorp/terraform-plugin-framework/provider/schema"
	"github.com/hashicorp/terraform-plugin-framework/resource"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/flagenv"
	"github.com/warren-vm/warren/provider/internal/datasources"
	"github.com/warren-vm/warren/provider/internal/resources"
)

// Config configures the plugin. Users' settings come from Terraform.
type Config struct {
	// Version is reported to Terraform, and to the cluster in User-Agent.
	Version string
}

// New returns the provider, ready to be served over protocol 6.
func New(config Config) provider.Provider { return warren{config} }

type warren struct{ config Config }

func (w warren) Metadata(_ context.Context, _ provider.MetadataRequest, resp *provider.MetadataResponse) {
	resp.TypeName, resp.Version = "warren", w.config.Version
}

func (warren) Schema(_ context.Context, _ provider.SchemaRequest, resp *provider.SchemaResponse) {
	resp.Schema = schema.Schema{
		MarkdownDescription: "Declares the templates, pools, snapshot policies, teams and keys of a Warren cluster. " +
			"Programs then get sandboxes from them through the E2B SDKs.",
		Attributes: map[string]schema.Attribute{
			"endpoint": schema.StringAttribute{
				MarkdownDescription: "The address of the cluster's API, such as `http://127.0.0.1:8000`, or those of several nodes, separated by commas. Defaults to `WARREN_ENDPOINT`.",
				Optional:            true,
			},
			"api_key": schema.StringAttribute{
				MarkdownDescription: "The API key. Defaults to `WARREN_API_KEY`.",
				Optional:            true,
				Sensitive:           true,
			},
		},
	}
}

func (w warren) Configure(ctx context.Context, req provider.ConfigureRequest, resp *provider.ConfigureResponse) {
	var settings struct {
		Endpoint types.String `tfsdk:"endpoint"`
		APIKey   types.String `tfsdk:"api_key"`
	}
	if resp.Diagnostics.Append(req.Config.Get(ctx, &settings)...); resp.Diagnostics.HasError() {
		return
	}
	// New resources can be planned without a client. Terraform configures again before it applies.
	if settings.Endpoint.IsUnknown() || settings.APIKey.IsUnknown() {
		return
	}
	config := client.Config{
		Endpoint:  setting(settings.Endpoint, "endpoint", &resp.Diagnostics),
		APIKey:    setting(settings.APIKey, "api_key", &resp.Diagnostics),
		UserAgent: "terraform-provider-warren/" + w.config.Version,
	}
	if resp.Diagnostics.HasError() {
		return
	}
	c, err := client.New(config)
	if err != nil {
		resp.Diagnostics.AddError("Invalid provider configuration", err.Error())
		return
	}
	resp.ResourceData, resp.EphemeralResourceData, resp.DataSourceData = c, c, c
}

// setting returns an attribute, or else a variable. It trims the newline that file() leaves on a key.
func setting(configured types.String, attribute string, diags *diag.Diagnostics) string {
	value := flagenv.Clean(configured.ValueString())
	if configured.IsNull() {
		value = flagenv.Lookup(attribute)
	}
	if value == "" {
		diags.AddAttributeError(path.Root(attribute), "Missing "+attribute,
			"Set "+attribute+" in the provider block, or "+flagenv.Name(attribute)+" in the environment. `warren env` prints the variables for a local cluster.")
	}
	return value
}

func (warren) Resources(context.Context) []func() resource.Resource {
	return []func() resource.Resource{
		resources.NewTemplate, resources.NewPool, resources.NewSnapshotPolicy, resources.NewVolume,
		resources.NewTeam, resources.NewAPIKey, resources.NewRegistryCredentials, resources.NewSecret,
	}
}

func (warren) EphemeralResources(context.Context) []func() ephemeral.EphemeralResource {
	return []func() ephemeral.EphemeralResource{resources.NewEphemeralAPIKey}
}

func (warren) DataSources(context.Context) []func() datasource.DataSource { return datasources.All() }
