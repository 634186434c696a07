package resources

import (
	"regexp"

	"github.com/hashicorp/terraform-plugin-framework-validators/mapvalidator"
	"github.com/hashicorp/terraform-plugin-framework-validators/stringvalidator"
	"github.com/hashicorp/terraform-plugin-framework/attr"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

// This file has a pool's attributes headers and proxy.

var headersOfDomain = types.MapType{ElemType: types.StringType}

// The cluster changes other spellings of domains and values, which would then not read back.
var headersAttribute = schema.MapAttribute{
	MarkdownDescription: "For each domain, such as `example.com` or `*.example.com`, the headers that are set on the HTTPS requests of the pool's sandboxes. " +
		"A value can hold a `warren_secret`'s `placeholder`. Any key of the team can read the rest of it. At most 64 domains.",
	ElementType: headersOfDomain,
	Optional:    true,
	Validators: []validator.Map{
		mapvalidator.SizeAtMost(64), mapvalidator.NoNullValues(),
		mapvalidator.KeysAre(stringvalidator.RegexMatches(regexp.MustCompile(`^(\*\.)?[a-z0-9_.-]*[a-z0-9-]$`), `must be a domain in lower case, or "*." and one`)),
		mapvalidator.ValueMapsAre(mapvalidator.NoNullValues(), mapvalidator.KeysAre(headerName),
			mapvalidator.ValueStringsAre(stringvalidator.RegexMatches(regexp.MustCompile(`^(\S(.*\S)?)?$`), "must be one line, with no space at its ends"))),
	},
}

var proxyAttribute = schema.SingleNestedAttribute{
	MarkdownDescription: "A SOCKS5 proxy that carries all outbound TCP of the pool's sandboxes. If it fails, so do their connections.",
	Optional:            true,
	Attributes: map[string]schema.Attribute{
		"address":  schema.StringAttribute{MarkdownDescription: "The proxy's host and port.", Required: true},
		"username": schema.StringAttribute{MarkdownDescription: "The name to log in with.", Optional: true},
		"password_wo": schema.StringAttribute{
			MarkdownDescription: "The password. It is in neither the plan nor the state, which needs Terraform or OpenTofu 1.11.",
			Optional:            true,
			Sensitive:           true,
			WriteOnly:           true,
		},
		"password_wo_version": schema.Int64Attribute{MarkdownDescription: "Change this to send `password_wo` again.", Optional: true},
		"tls":                 schema.BoolAttribute{MarkdownDescription: "Whether to connect to the proxy over TLS.", Optional: true},
		"server_name":         schema.StringAttribute{MarkdownDescription: "The name in the proxy's certificate, by default its host.", Optional: true},
		"ca_cert":             schema.StringAttribute{MarkdownDescription: "PEM certificates to trust for the proxy, in place of the host's own.", Optional: true},
	},
}

func headersOf(m types.Map) map[string]map[string]string {
	rules := map[string]map[string]string{}
	for domain, element := range m.Elements() {
		if headers, ok := element.(types.Map); ok {
			rules[domain] = mapOf(headers)
		}
	}
	return rules
}

func optionalHeaders(prior types.Map, rules map[string]map[string]string) types.Map {
	if len(rules) == 0 && (prior.IsNull() || len(prior.Elements()) > 0) {
		return types.MapNull(headersOfDomain)
	}
	elements := map[string]attr.Value{}
	for domain, headers := range rules {
		elements[domain] = optionalMap(types.MapValueMust(types.StringType, nil), headers)
	}
	return types.MapValueMust(headersOfDomain, elements)
}

// field returns an attribute of an object, which is null if the object is.
func field[T attr.Value](o types.Object, name string) T {
	value, _ := o.Attributes()[name].(T)
	return value
}

func proxyOf(o types.Object) *client.EgressProxy {
	if o.IsNull() {
		return nil
	}
	text := func(name string) string { return field[types.String](o, name).ValueString() }
	return &client.EgressProxy{
		Address: text("address"), Username: text("username"), Password: text("password_wo"),
		TLS: field[types.Bool](o, "tls").ValueBool(), ServerName: text("server_name"), CACert: text("ca_cert"),
	}
}

func optionalProxy(prior types.Object, p *client.EgressProxy) types.Object {
	fields := map[string]attr.Type{}
	for name, a := range proxyAttribute.Attributes {
		fields[name] = a.GetType()
	}
	if p == nil {
		return types.ObjectNull(fields)
	}
	return types.ObjectValueMust(fields, map[string]attr.Value{
		"address":             types.StringValue(p.Address),
		"username":            optionalString(field[types.String](prior, "username"), p.Username),
		"password_wo":         types.StringNull(),
		"password_wo_version": field[types.Int64](prior, "password_wo_version"),
		"tls":                 optionalBool(field[types.Bool](prior, "tls"), p.TLS),
		"server_name":         optionalString(field[types.String](prior, "server_name"), p.ServerName),
		"ca_cert":             optionalString(field[types.String](prior, "ca_cert"), p.CACert),
	})
}
