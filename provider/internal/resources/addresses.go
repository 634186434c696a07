package resources

import (
	"context"
	"fmt"
	"net/netip"
	"regexp"

	"github.com/hashicorp/terraform-plugin-framework-validators/stringvalidator"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
)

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
