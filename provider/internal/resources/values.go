package resources

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/hashicorp/terraform-plugin-framework-validators/stringvalidator"
	"github.com/hashicorp/terraform-plugin-framework/attr"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema/planmodifier"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"
)

const nameRule = "1 to 63 lowercase letters, digits, hyphens and underscores, beginning with a letter or a digit"

var validName = stringvalidator.RegexMatches(regexp.MustCompile(`^[a-z0-9][a-z0-9_-]{0,62}$`), "must be "+nameRule)

// The API does not tell a zero value from an absent one, but Terraform does. These functions map a
// zero value to null, unless the prior value spells it out.

func optionalString(prior types.String, value string) types.String {
	if value == "" && !prior.Equal(types.StringValue("")) {
		return types.StringNull()
	}
	return types.StringValue(value)
}

func optionalBool(prior types.Bool, value bool) types.Bool {
	if !value && !prior.Equal(types.BoolValue(false)) {
		return types.BoolNull()
	}
	return types.BoolValue(value)
}

func optionalInt(prior types.Int64, value int) types.Int64 {
	if value == 0 && !prior.Equal(types.Int64Value(0)) {
		return types.Int64Null()
	}
	return types.Int64Value(int64(value))
}

func optionalList(prior types.List, values []string) types.List {
	if len(values) == 0 && (prior.IsNull() || len(prior.Elements()) > 0) {
		return types.ListNull(types.StringType)
	}
	elements := make([]attr.Value, len(values))
	for i, v := range values {
		elements[i] = types.StringValue(v)
	}
	return types.ListValueMust(types.StringType, elements)
}

func optionalSet(prior types.Set, values []string) types.Set {
	if len(values) == 0 && (prior.IsNull() || len(prior.Elements()) > 0) {
		return types.SetNull(types.StringType)
	}
	list := optionalList(types.ListValueMust(types.StringType, nil), slices.Compact(slices.Sorted(slices.Values(values))))
	return types.SetValueMust(types.StringType, list.Elements())
}

// stringsOf returns the elements of a list or a set.
func stringsOf(collection interface{ Elements() []attr.Value }) (values []string) {
	for _, element := range collection.Elements() {
		if s, ok := element.(types.String); ok {
			values = append(values, s.ValueString())
		}
	}
	return values
}

func mapOf(m types.Map) map[string]string {
	values := map[string]string{}
	for key, element := range m.Elements() {
		if s, ok := element.(types.String); ok {
			values[key] = s.ValueString()
		}
	}
	return values
}

func optionalMap(prior types.Map, values map[string]string) types.Map {
	if len(values) == 0 && (prior.IsNull() || len(prior.Elements()) > 0) {
		return types.MapNull(types.StringType)
	}
	elements := make(map[string]attr.Value, len(values))
	for k, v := range values {
		elements[k] = types.StringValue(v)
	}
	return types.MapValueMust(types.StringType, elements)
}

// durationAttribute is an optional duration for which "5m" and "300s" are no change.
func durationAttribute(description string) schema.StringAttribute {
	return schema.StringAttribute{
		MarkdownDescription: description + " A duration of at least a second, such as `90s` or `1h30m`.",
		Optional:            true,
		Validators:          []validator.String{duration{}},
		PlanModifiers:       []planmodifier.String{duration{}},
	}
}

type duration struct{}

func (duration) Description(context.Context) string {
	return `a duration of at least a second, in the units s, m and h, such as "90s" or "1h30m"`
}

func (d duration) MarkdownDescription(ctx context.Context) string { return d.Description(ctx) }

func (d duration) ValidateString(ctx context.Context, req validator.StringRequest, resp *validator.StringResponse) {
	if req.ConfigValue.IsNull() || req.ConfigValue.IsUnknown() {
		return
	}
	if value, err := time.ParseDuration(req.ConfigValue.ValueString()); err != nil || value < time.Second {
		resp.Diagnostics.AddAttributeError(req.Path, "Invalid duration",
			fmt.Sprintf("%s must be %s, but is %s.", req.Path, d.Description(ctx), req.ConfigValue))
	}
}

// PlanModifyString keeps the state's spelling. Terraform lets a plan do so in place of the configuration's.
func (duration) PlanModifyString(_ context.Context, req planmodifier.StringRequest, resp *planmodifier.StringResponse) {
	have, haveErr := time.ParseDuration(req.StateValue.ValueString())
	want, wantErr := time.ParseDuration(req.PlanValue.ValueString())
	if haveErr == nil && wantErr == nil && have == want {
		resp.PlanValue = req.StateValue
	}
}
