// Package datasources holds the provider's data sources. Each is a table of fields, from which both
// its schema and its state are made.
package datasources

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/hashicorp/terraform-plugin-framework-validators/stringvalidator"
	"github.com/hashicorp/terraform-plugin-framework/attr"
	"github.com/hashicorp/terraform-plugin-framework/datasource"
	"github.com/hashicorp/terraform-plugin-framework/datasource/schema"
	"github.com/hashicorp/terraform-plugin-framework/diag"
	"github.com/hashicorp/terraform-plugin-framework/path"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

const readTimeout = 2 * time.Minute

// field is an attribute that is read from an API object O.
type field[O any] struct {
	name, description string
	get               func(O) attr.Value
}

// text returns s as an attribute, which is null if s is empty.
func text(s string) attr.Value {
	if s == "" {
		return types.StringNull()
	}
	return types.StringValue(s)
}

func number(n int) attr.Value { return types.Int64Value(int64(n)) }

func instant(t time.Time) attr.Value { return types.StringValue(t.UTC().Format(time.RFC3339)) }

func dictionary(m map[string]string) attr.Value {
	elements := map[string]attr.Value{}
	for key, value := range m {
		elements[key] = types.StringValue(value)
	}
	return types.MapValueMust(types.StringType, elements)
}

func attributes[O any](fields []field[O]) map[string]schema.Attribute {
	all := map[string]schema.Attribute{}
	for _, f := range fields {
		switch f.get(*new(O)).(type) {
		case types.Int64:
			all[f.name] = schema.Int64Attribute{MarkdownDescription: f.description, Computed: true}
		case types.Bool:
			all[f.name] = schema.BoolAttribute{MarkdownDescription: f.description, Computed: true}
		case types.Map:
			all[f.name] = schema.MapAttribute{MarkdownDescription: f.description, Computed: true, ElementType: types.StringType}
		default:
			all[f.name] = schema.StringAttribute{MarkdownDescription: f.description, Computed: true}
		}
	}
	return all
}

func values[O any](fields []field[O], object O) map[string]attr.Value {
	all := map[string]attr.Value{}
	for _, f := range fields {
		all[f.name] = f.get(object)
	}
	return all
}

// source is a data source. read returns the attributes that it computes.
type source struct {
	kind, description string
	attributes        map[string]schema.Attribute
	read              func(context.Context, *client.Client, datasource.ReadRequest, *diag.Diagnostics) (map[string]attr.Value, error)

	client *client.Client
}

var _ datasource.DataSourceWithConfigure = (*source)(nil)

func (s *source) Metadata(_ context.Context, req datasource.MetadataRequest, resp *datasource.MetadataResponse) {
	resp.TypeName = req.ProviderTypeName + "_" + s.kind
}

func (s *source) Schema(_ context.Context, _ datasource.SchemaRequest, resp *datasource.SchemaResponse) {
	resp.Schema = schema.Schema{MarkdownDescription: s.description, Attributes: s.attributes}
}

func (s *source) Configure(_ context.Context, req datasource.ConfigureRequest, _ *datasource.ConfigureResponse) {
	s.client, _ = req.ProviderData.(*client.Client)
}

func (s *source) Read(ctx context.Context, req datasource.ReadRequest, resp *datasource.ReadResponse) {
	summary := "Cannot read the " + s.kind
	if s.client == nil {
		resp.Diagnostics.AddError(summary, "The provider's endpoint or api_key is not known until apply. Add what they depend on to depends_on.")
		return
	}
	call, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	computed, err := s.read(call, s.client, req, &resp.Diagnostics)
	switch {
	case errors.Is(err, client.ErrNotFound):
		resp.Diagnostics.AddError(summary, fmt.Sprintf("%v\n\n`warren %s list` shows what exists for this key's team.", err, s.kind))
	case errors.Is(err, client.ErrUnauthorized), errors.Is(err, client.ErrForbidden):
		resp.Diagnostics.AddError(summary, err.Error()+"\n\nCheck the provider's api_key, or WARREN_API_KEY.")
	case err != nil:
		resp.Diagnostics.AddError(summary, err.Error())
	}
	for name, value := range computed {
		resp.Diagnostics.Append(resp.State.SetAttribute(ctx, path.Root(name), value)...)
	}
}

// lookup makes a data source that finds one object by its ID or its name. The fields include both.
func lookup[O any](kind, description string, get func(*client.Client, context.Context, string) (O, error), fields []field[O]) *source {
	given := stringvalidator.LengthAtLeast(1)
	all := attributes(fields)
	maps.Copy(all, map[string]schema.Attribute{
		"id": schema.StringAttribute{
			MarkdownDescription: "The ID. Give this or `name`.", Optional: true, Computed: true,
			Validators: []validator.String{given, stringvalidator.ExactlyOneOf(path.MatchRoot("name"))},
		},
		"name": schema.StringAttribute{
			MarkdownDescription: "The name. Give this or `id`.", Optional: true, Computed: true, Validators: []validator.String{given},
		},
	})
	read := func(ctx context.Context, c *client.Client, req datasource.ReadRequest, diags *diag.Diagnostics) (map[string]attr.Value, error) {
		var id, name types.String
		diags.Append(req.Config.GetAttribute(ctx, path.Root("id"), &id)...)
		diags.Append(req.Config.GetAttribute(ctx, path.Root("name"), &name)...)
		object, err := get(c, ctx, id.ValueString()+name.ValueString())
		if err != nil {
			return nil, err
		}
		return values(fields, object), nil
	}
	return &source{kind: kind, description: description, attributes: all, read: read}
}
