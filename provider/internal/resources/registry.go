package resources

import (
	"context"
	"regexp"

	"github.com/hashicorp/terraform-plugin-framework-timeouts/resource/timeouts"
	"github.com/hashicorp/terraform-plugin-framework-validators/stringvalidator"
	"github.com/hashicorp/terraform-plugin-framework/resource"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

type registryModel struct {
	ID              types.String   `tfsdk:"id"`
	Host            types.String   `tfsdk:"host"`
	Username        types.String   `tfsdk:"username"`
	Password        types.String   `tfsdk:"password_wo"`
	PasswordVersion types.Int64    `tfsdk:"password_wo_version"`
	Timeouts        timeouts.Value `tfsdk:"timeouts"`
}

func (m registryModel) common() Common { return Common{ID: m.ID, Name: m.Host, Timeouts: m.Timeouts} }

// NewRegistryCredentials returns the resource warren_registry_credentials.
func NewRegistryCredentials() resource.Resource {
	put := func(ctx context.Context, c *client.Client, m registryModel) (client.Registry, error) {
		return c.PutRegistry(ctx, m.Host.ValueString(), client.RegistryCredentials{Username: m.Username.ValueString(), Password: m.Password.ValueString()})
	}
	notEmpty := []validator.String{stringvalidator.LengthAtLeast(1)}
	return &managed[registryModel, client.Registry]{
		kind: "registry_credentials",
		description: "The login with which the team pulls images from one registry. It replaces any that the team has for it. " +
			"The password is write-only, which needs Terraform or OpenTofu 1.11.",
		attributes: map[string]schema.Attribute{
			"name": nil,
			"host": fixedString("The registry, such as `ghcr.io`, `docker.io` or `registry.example.com:5000`.",
				stringvalidator.RegexMatches(regexp.MustCompile(`^[a-z0-9.:\[\]-]+$`), "must be a lowercase host with an optional port, without a scheme or a path")),
			"username": schema.StringAttribute{MarkdownDescription: "The name to log in with. For ECR, give an access key's ID, and for Artifact Registry `_json_key`. " +
				"Warren then renews the registry's tokens by itself.", Required: true, Validators: notEmpty},
			"password_wo": schema.StringAttribute{
				MarkdownDescription: "The password or token, the access key's secret, or the service account's key file. It is in neither the plan nor the state, so Terraform does not see it change.",
				Required:            true,
				Sensitive:           true,
				WriteOnly:           true,
				Validators:          notEmpty,
			},
			"password_wo_version": schema.Int64Attribute{MarkdownDescription: "Change this to send `password_wo` again.", Optional: true},
		},
		writeOnly: func(plan *registryModel, config registryModel) { plan.Password = config.Password },
		create:    put,
		update:    put,
		read:      findRegistry,
		delete:    (*client.Client).DeleteRegistry,
	}
}

func findRegistry(c *client.Client, ctx context.Context, host string) (client.Registry, error) { //nolint:revive // the shape of a client's method
	all, err := c.Registries(ctx)
	if err != nil {
		return client.Registry{}, err
	}
	for _, r := range all {
		if r.Host == host {
			return r, nil
		}
	}
	return client.Registry{}, client.ErrNotFound
}

func (m registryModel) from(r client.Registry) registryModel {
	// The ID is the cluster's spelling of the host. Docker Hub has several.
	m.ID, m.Username, m.Password = types.StringValue(r.Host), types.StringValue(r.Username), types.StringNull()
	if m.Host.IsNull() {
		m.Host = m.ID
	}
	return m
}
