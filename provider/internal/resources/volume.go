package resources

import (
	"context"
	"fmt"

	"github.com/hashicorp/terraform-plugin-framework-validators/int64validator"
	"github.com/hashicorp/terraform-plugin-framework/resource"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema/int64default"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

type volumeModel struct {
	Common
	SizeMB types.Int64 `tfsdk:"size_mb"`
}

// NewVolume returns the resource warren_volume.
func NewVolume() resource.Resource {
	return &managed[volumeModel, client.Volume]{
		kind: "volume",
		description: "A persistent volume: a tree of files that sandboxes mount by its name, and that outlives them. " +
			"Destroying it deletes its files, even while it is mounted.",
		attributes: map[string]schema.Attribute{
			"size_mb": schema.Int64Attribute{
				MarkdownDescription: fmt.Sprintf("The most MiB that its files may take. It reserves nothing, and can change in place. Defaults to `%d`.",
					client.DefaultVolumeSizeMB),
				Optional:   true,
				Computed:   true,
				Default:    int64default.StaticInt64(client.DefaultVolumeSizeMB),
				Validators: []validator.Int64{int64validator.AtLeast(1)},
			},
		},
		create: func(ctx context.Context, c *client.Client, m volumeModel) (client.Volume, error) {
			return c.CreateVolume(ctx, m.spec())
		},
		update: func(ctx context.Context, c *client.Client, m volumeModel) (client.Volume, error) {
			return c.UpdateVolume(ctx, m.ID.ValueString(), m.spec())
		},
		read:   (*client.Client).Volume,
		delete: (*client.Client).DeleteVolume,
	}
}

func (m volumeModel) spec() client.VolumeSpec {
	return client.VolumeSpec{Name: m.Name.ValueString(), SizeMB: int(m.SizeMB.ValueInt64())}
}

func (m volumeModel) from(v client.Volume) volumeModel {
	m.ID = types.StringValue(v.ID)
	m.Name = types.StringValue(v.Spec.Name)
	m.SizeMB = types.Int64Value(int64(v.Spec.SizeMB))
	return m
}
