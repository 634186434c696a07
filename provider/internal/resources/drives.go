package resources

import (
	"regexp"

	"github.com/hashicorp/terraform-plugin-framework-validators/listvalidator"
	"github.com/hashicorp/terraform-plugin-framework-validators/stringvalidator"
	"github.com/hashicorp/terraform-plugin-framework/attr"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

var driveType = types.ObjectType{AttrTypes: map[string]attr.Type{"image": types.StringType, "path": types.StringType, "read_only": types.BoolType}}

func drivesAttribute() schema.Attribute {
	return schema.ListNestedAttribute{
		MarkdownDescription: "Images to mount in the build and in every sandbox, such as data sets and tools. " +
			"They are added to the parent's, and replace one at the same path. A template can have four in all.",
		Optional:   true,
		Validators: []validator.List{listvalidator.SizeAtMost(4), listvalidator.NoNullValues()},
		NestedObject: schema.NestedAttributeObject{Attributes: map[string]schema.Attribute{
			"image": schema.StringAttribute{
				MarkdownDescription: "An OCI image, whose whole file system is the drive. Each build asks the registry what the tag means.",
				Required:            true,
				Validators:          []validator.String{stringvalidator.LengthBetween(1, 512)},
			},
			"path": schema.StringAttribute{
				MarkdownDescription: "Where it is mounted. It cannot lie in another drive, or in `/dev`, `/proc`, `/run` or `/sys`.",
				Required:            true,
				Validators:          []validator.String{stringvalidator.RegexMatches(regexp.MustCompile(`^(/[^/]+)+$`), `must be absolute, with no final "/"`)},
			},
			"read_only": schema.BoolAttribute{
				MarkdownDescription: "Whether the host refuses writes. By default each sandbox writes to a copy of its own.",
				Optional:            true,
			},
		}},
	}
}

func drivesSpec(list types.List) (drives []client.Drive) {
	for _, element := range list.Elements() {
		a := element.(types.Object).Attributes()
		drives = append(drives, client.Drive{
			Image: a["image"].(types.String).ValueString(), Path: a["path"].(types.String).ValueString(), ReadOnly: a["read_only"].(types.Bool).ValueBool(),
		})
	}
	return drives
}

// optionalDrives maps an empty list and a false read_only to null, unless the prior value spells them out.
func optionalDrives(prior types.List, drives []client.Drive) types.List {
	old := prior.Elements()
	if len(drives) == 0 && (prior.IsNull() || len(old) > 0) {
		return types.ListNull(driveType)
	}
	elements := make([]attr.Value, len(drives))
	for i, d := range drives {
		readOnly := types.BoolNull()
		if d.ReadOnly || i < len(old) && types.BoolValue(false).Equal(old[i].(types.Object).Attributes()["read_only"]) {
			readOnly = types.BoolValue(d.ReadOnly)
		}
		elements[i] = types.ObjectValueMust(driveType.AttrTypes, map[string]attr.Value{
			"image": types.StringValue(d.Image), "path": types.StringValue(d.Path), "read_only": readOnly,
		})
	}
	return types.ListValueMust(driveType, elements)
}
