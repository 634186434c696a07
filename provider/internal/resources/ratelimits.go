package resources

import (
	"fmt"

	"github.com/hashicorp/terraform-plugin-framework-validators/int64validator"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

// RateLimitsModel holds the attributes that templates and pools share. It is exported so that the framework can fill it in.
type RateLimitsModel struct {
	MaxNetworkMbps     types.Int64 `tfsdk:"max_network_mbps"`
	MaxDiskMBPerSecond types.Int64 `tfsdk:"max_disk_mb_per_second"`
	MaxDiskIOPS        types.Int64 `tfsdk:"max_disk_iops"`
}

// rateLimit returns one of the attributes.
func rateLimit(description string, least int64, note string) schema.Attribute {
	const most = 1_000_000
	return schema.Int64Attribute{
		MarkdownDescription: fmt.Sprintf("%s From %d to %d. %s", description, least, most, note),
		Optional:            true,
		Validators:          []validator.Int64{int64validator.Between(least, most)},
	}
}

// withRateLimits adds the attributes of RateLimitsModel. note ends each description.
func withRateLimits(note string, attributes map[string]schema.Attribute) map[string]schema.Attribute {
	attributes["max_network_mbps"] = rateLimit("The most megabits a second that each sandbox sends, and that it receives. It needs hosts on Firecracker.", 1, note)
	attributes["max_disk_mb_per_second"] = rateLimit("The most MiB a second that a sandbox reads and writes on each drive.", 1, note)
	attributes["max_disk_iops"] = rateLimit("The most operations a second that a sandbox makes on each drive.", 10, note)
	return attributes
}

func (m RateLimitsModel) rateLimits() client.RateLimits {
	return client.RateLimits{
		MaxNetworkMbps:     int(m.MaxNetworkMbps.ValueInt64()),
		MaxDiskMBPerSecond: int(m.MaxDiskMBPerSecond.ValueInt64()),
		MaxDiskIOPS:        int(m.MaxDiskIOPS.ValueInt64()),
	}
}

func (m RateLimitsModel) from(l client.RateLimits) RateLimitsModel {
	return RateLimitsModel{
		MaxNetworkMbps:     optionalInt(m.MaxNetworkMbps, l.MaxNetworkMbps),
		MaxDiskMBPerSecond: optionalInt(m.MaxDiskMBPerSecond, l.MaxDiskMBPerSecond),
		MaxDiskIOPS:        optionalInt(m.MaxDiskIOPS, l.MaxDiskIOPS),
	}
}
