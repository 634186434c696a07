package resources

import (
	"context"
	"fmt"
	"math/big"

	"github.com/hashicorp/terraform-plugin-framework/attr"
	"github.com/hashicorp/terraform-plugin-framework/attr/xattr"
	"github.com/hashicorp/terraform-plugin-framework/types/basetypes"
	"github.com/hashicorp/terraform-plugin-go/tftypes"
)

// wholeNumber is the type of every integer attribute. Given 1.5, the framework's own type fails before
// any validator runs, and tells the user to report a bug in the provider.
type wholeNumber struct{ basetypes.Int64Type }

// Equal also accepts the framework's type, which is the one that the values report.
func (w wholeNumber) Equal(other attr.Type) bool {
	_, same := other.(wholeNumber)
	return same || w.Int64Type.Equal(other)
}

// ValueFromTerraform returns an ordinary types.Int64, or else a value that fails its validation.
func (w wholeNumber) ValueFromTerraform(ctx context.Context, in tftypes.Value) (attr.Value, error) {
	value, err := w.Int64Type.ValueFromTerraform(ctx, in)
	if given := new(big.Float); err != nil && in.As(&given) == nil {
		return badNumber{given: given}, nil
	}
	return value, err
}

type badNumber struct {
	basetypes.Int64Value
	given *big.Float
}

var _ xattr.ValidateableAttribute = badNumber{}

func (b badNumber) ValidateAttribute(_ context.Context, req xattr.ValidateAttributeRequest, resp *xattr.ValidateAttributeResponse) {
	problem := "must be a whole number"
	if b.given.IsInt() {
		problem = "is out of range"
	}
	resp.Diagnostics.AddAttributeError(req.Path, "Invalid number", fmt.Sprintf("%s is %s, and %s.", req.Path, b.given.Text('g', 20), problem))
}
