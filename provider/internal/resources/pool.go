package resources

import (
	"context"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"github.com/hashicorp/terraform-plugin-framework-validators/int64validator"
	"github.com/hashicorp/terraform-plugin-framework-validators/mapvalidator"
	"github.com/hashicorp/terraform-plugin-framework-validators/setvalidator"
	"github.com/hashicorp/terraform-plugin-framework-validators/stringvalidator"
	"github.com/hashicorp/terraform-plugin-framework/attr"
	"github.com/hashicorp/terraform-plugin-framework/path"
	"github.com/hashicorp/terraform-plugin-framework/resource"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema/int64default"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

type poolModel struct {
	Common
	RateLimitsModel
	TemplateID       types.String `tfsdk:"template_id"`
	Warm             types.Int64  `tfsdk:"warm"`
	MaxSandboxes     types.Int64  `tfsdk:"max_sandboxes"`
	SnapshotPolicyID types.String `tfsdk:"snapshot_policy_id"`
	HostSelector     types.Map    `tfsdk:"host_selector"`
	AllowOut         types.Set    `tfsdk:"allow_out"`
	DenyOut          types.Set    `tfsdk:"deny_out"`
	Headers          types.Map    `tfsdk:"headers"`
	Proxy            types.Object `tfsdk:"proxy"`
}

var validLabel = stringvalidator.RegexMatches(regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._/-]{0,62}$`),
	"must be 1 to 63 letters, digits and characters of ._/-, beginning with a letter or a digit")

type pool struct {
	managed[poolModel, client.Pool]
}

var _ resource.ResourceWithModifyPlan = (*pool)(nil)

// NewPool returns the resource warren_pool.
func NewPool() resource.Resource {
	return &pool{managed[poolModel, client.Pool]{
		kind: "pool",
		description: "Keeps sandboxes of one template restored and waiting. Every sandbox that is created from the template " +
			"belongs to the pool, so calling code names only the template. When no warm sandbox is left, one is restored on demand.\n\n" +
			"The pool fills in the background, after the apply. Destroying it leaves the sandboxes in use running, without its outbound rules.",
		attributes: withRateLimits("A lower limit of the template's holds too, and a change reaches the sandboxes that run.", map[string]schema.Attribute{
			"template_id": schema.StringAttribute{
				MarkdownDescription: "The template's ID. A template has at most one pool.",
				Required:            true,
				Validators:          []validator.String{stringvalidator.LengthAtLeast(1)},
			},
			"warm": schema.Int64Attribute{
				MarkdownDescription: "How many sandboxes are kept waiting, at most 10000. Defaults to 0.",
				Optional:            true,
				Computed:            true,
				Default:             int64default.StaticInt64(0),
				Validators:          []validator.Int64{int64validator.Between(0, 10000)},
			},
			"max_sandboxes": schema.Int64Attribute{
				MarkdownDescription: "The most sandboxes that may run at once, no less than `warm`. A create beyond it gets status 429. " +
					"By default there is no bound.",
				Optional:   true,
				Validators: []validator.Int64{int64validator.AtLeast(1), int64validator.AtLeastSumOf(path.MatchRoot("warm"))},
			},
			"snapshot_policy_id": schema.StringAttribute{
				MarkdownDescription: "The ID of the snapshot policy that rules the pool's sandboxes.",
				Optional:            true,
			},
			"host_selector": schema.MapAttribute{
				MarkdownDescription: "Labels that a host must have to start the pool's sandboxes, as given to `warren-hostd --labels`. " +
					"At most 32. A change replaces warm sandboxes, and leaves those in use where they are.",
				ElementType: types.StringType,
				Optional:    true,
				Validators: []validator.Map{
					mapvalidator.SizeAtMost(32), mapvalidator.NoNullValues(), mapvalidator.KeysAre(validLabel), mapvalidator.ValueStringsAre(validLabel),
				},
			},
			"deny_out": ruleSet("IPv4 addresses and CIDR ranges that the pool's sandboxes cannot reach, whatever their callers ask for. "+
				"The rules also bind forks and sandboxes created from their snapshots, and a change reaches those that run.", addresses{}),
			"allow_out": ruleSet("Exceptions to `deny_out`, which must be set too: IPv4 addresses, CIDR ranges and, if `deny_out` holds `0.0.0.0/0`, "+
				"domains such as `example.com` and `*.example.com`.", stringvalidator.Any(addresses{}, domain)),
			"headers": headersAttribute,
			"proxy":   proxyAttribute,
		}),
		writeOnly: func(plan *poolModel, config poolModel) { plan.Proxy = config.Proxy },
		create: func(ctx context.Context, c *client.Client, m poolModel) (client.Pool, error) {
			return c.CreatePool(ctx, m.spec())
		},
		update: func(ctx context.Context, c *client.Client, m poolModel) (client.Pool, error) {
			return c.UpdatePool(ctx, m.ID.ValueString(), m.spec())
		},
		read:   (*client.Client).Pool,
		delete: (*client.Client).DeletePool,
	}}
}

// ModifyPlan refuses allow_out without deny_out. A validator would also stop the refresh and the
// destruction of a pool that was stored that way, so such a pool gets a warning until it changes.
func (*pool) ModifyPlan(ctx context.Context, req resource.ModifyPlanRequest, resp *resource.ModifyPlanResponse) {
	if req.Plan.Raw.IsNull() {
		return
	}
	var m poolModel
	resp.Diagnostics.Append(req.Plan.Get(ctx, &m)...)
	mayAllowAll := slices.ContainsFunc(m.AllowOut.Elements(), func(v attr.Value) bool { return v.IsUnknown() || v.Equal(types.StringValue("0.0.0.0/0")) })
	if len(m.AllowOut.Elements()) == 0 || mayAllowAll || m.DenyOut.IsUnknown() || len(m.DenyOut.Elements()) > 0 {
		return
	}
	report := resp.Diagnostics.AddAttributeError
	if req.Plan.Raw.Equal(req.State.Raw) {
		report = resp.Diagnostics.AddAttributeWarning
	}
	report(path.Root("allow_out"), "allow_out alone restricts nothing",
		`allow_out only makes exceptions to deny_out. To reach nothing else, set deny_out = ["0.0.0.0/0"].`)
}

func ruleSet(description string, entry validator.String) schema.SetAttribute {
	return schema.SetAttribute{
		MarkdownDescription: description + " At most 256 entries.",
		ElementType:         types.StringType,
		Optional:            true,
		Validators:          []validator.Set{setvalidator.SizeAtMost(256), setvalidator.NoNullValues(), setvalidator.ValueStringsAre(entry)},
	}
}

func (m poolModel) spec() client.PoolSpec {
	return client.PoolSpec{
		Name:             m.Name.ValueString(),
		TemplateID:       m.TemplateID.ValueString(),
		Warm:             int(m.Warm.ValueInt64()),
		MaxSandboxes:     int(m.MaxSandboxes.ValueInt64()),
		SnapshotPolicyID: m.SnapshotPolicyID.ValueString(),
		RateLimits:       m.rateLimits(),
		HostSelector:     mapOf(m.HostSelector),
		AllowOut:         stringsOf(m.AllowOut),
		DenyOut:          stringsOf(m.DenyOut),
		Headers:          headersOf(m.Headers),
		Proxy:            proxyOf(m.Proxy),
	}
}

func (m poolModel) from(p client.Pool) poolModel {
	m.ID = types.StringValue(p.ID)
	m.Name = types.StringValue(p.Spec.Name)
	m.TemplateID = types.StringValue(p.Spec.TemplateID)
	m.Warm = types.Int64Value(int64(p.Spec.Warm))
	m.MaxSandboxes = optionalInt(m.MaxSandboxes, p.Spec.MaxSandboxes)
	m.SnapshotPolicyID = optionalString(m.SnapshotPolicyID, p.Spec.SnapshotPolicyID)
	m.RateLimitsModel = m.RateLimitsModel.from(p.Spec.RateLimits)
	m.HostSelector = optionalMap(m.HostSelector, p.Spec.HostSelector)
	m.AllowOut = optionalSet(m.AllowOut, p.Spec.AllowOut)
	m.DenyOut = optionalSet(m.DenyOut, p.Spec.DenyOut)
	m.Headers = optionalHeaders(m.Headers, p.Spec.Headers)
	m.Proxy = optionalProxy(m.Proxy, p.Spec.Proxy)
	return m
}

// domain catches URLs, ports and mistyped ranges. The cluster knows the finer rules.
var domain = stringvalidator.RegexMatches(regexp.MustCompile(`^(\*\.)?[^\s*/:]+$`), `must be a domain, or "*." and a domain`)

// addresses accepts an IPv4 address or range.
type addresses struct{}

func (addresses) Description(context.Context) string { return "an IPv4 address or CIDR range" }

func (a addresses) MarkdownDescription(ctx context.Context) string { return a.Description(ctx) }

func (a addresses) ValidateString(ctx context.Context, req validator.StringRequest, resp *validator.StringResponse) {
	// What does not parse is the zero value, which is not IPv4.
	one, _ := netip.ParseAddr(req.ConfigValue.ValueString())
	many, _ := netip.ParsePrefix(req.ConfigValue.ValueString())
	if !req.ConfigValue.IsNull() && !req.ConfigValue.IsUnknown() && !one.Is4() && !many.Addr().Is4() {
		resp.Diagnostics.AddAttributeError(req.Path, "Invalid address", fmt.Sprintf("%s is not %s.", req.ConfigValue, a.Description(ctx)))
	}
}
