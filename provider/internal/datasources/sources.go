package datasources

import (
	"context"

	"github.com/hashicorp/terraform-plugin-framework-validators/mapvalidator"
	"github.com/hashicorp/terraform-plugin-framework/attr"
	"github.com/hashicorp/terraform-plugin-framework/datasource"
	"github.com/hashicorp/terraform-plugin-framework/datasource/schema"
	"github.com/hashicorp/terraform-plugin-framework/diag"
	"github.com/hashicorp/terraform-plugin-framework/path"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

// All returns the data sources.
func All() []func() datasource.DataSource {
	return []func() datasource.DataSource{template, snapshot, pool, hosts}
}

func template() datasource.DataSource {
	type T = client.Template
	return lookup("template", "Reads a template that is managed elsewhere, such as `base` or one from `warren build`. "+
		"Its values are those after inheritance.", (*client.Client).Template, append([]field[T]{
		{"id", "", func(t T) attr.Value { return text(t.ID) }},
		{"name", "", func(t T) attr.Value { return text(t.Spec.Name) }},
		{"image", "The OCI image that it starts with, if it names one.", func(t T) attr.Value { return text(t.Spec.Image) }},
		{"cpu_count", "The number of virtual CPUs.", func(t T) attr.Value { return number(t.Effective.CPUCount) }},
		{"memory_mb", "The memory, in MiB.", func(t T) attr.Value { return number(t.Effective.MemoryMB) }},
		{"disk_mb", "The size of the disk, in MiB.", func(t T) attr.Value { return number(t.Effective.DiskMB) }},
		{"env", "The variables that every command sees.", func(t T) attr.Value { return dictionary(t.Effective.Env) }},
		{"start_command", "The command that is left running in every sandbox, if any.", func(t T) attr.Value { return text(t.Effective.StartCommand) }},
		{"build_id", "The build that sandboxes start from. Null until one has succeeded.", func(t T) attr.Value { return text(t.ActiveBuildID) }},
		{"build_status", "The state of the latest build: `building`, `ready`, `failed` or `none`.", func(t T) attr.Value { return text(string(t.Build.Status)) }},
	}, rateLimits(func(t T) client.RateLimits { return t.Effective.RateLimits })...))
}

func snapshot() datasource.DataSource {
	type T = client.Snapshot
	return lookup("snapshot", "Reads a snapshot of a sandbox. A template can be built on it, with `from_template`.", (*client.Client).Snapshot, []field[T]{
		{"id", "", func(s T) attr.Value { return text(s.ID) }},
		{"name", "", func(s T) attr.Value { return text(s.Name) }},
		{"sandbox_id", "The sandbox that was captured, which may be gone.", func(s T) attr.Value { return text(s.SandboxID) }},
		{"template_id", "The template at the root of its ancestry.", func(s T) attr.Value { return text(s.TemplateID) }},
		{"parent_id", "The snapshot that it descends from, if any.", func(s T) attr.Value { return text(s.ParentID) }},
		{"snapshot_policy_id", "The policy that took it and may prune it, if any.", func(s T) attr.Value { return text(s.PolicyID) }},
		{"disk_only", "Whether it has no memory, so that sandboxes boot from it.", func(s T) attr.Value { return types.BoolValue(s.DiskOnly) }},
		{"created_at", "When it was taken, in RFC 3339.", func(s T) attr.Value { return instant(s.CreatedAt) }},
	})
}

func pool() datasource.DataSource {
	type T = client.Pool
	return lookup("pool", "Reads a pool, and how full it is at that moment.", (*client.Client).Pool, append([]field[T]{
		{"id", "", func(p T) attr.Value { return text(p.ID) }},
		{"name", "", func(p T) attr.Value { return text(p.Spec.Name) }},
		{"template_id", "The template's ID.", func(p T) attr.Value { return text(p.Spec.TemplateID) }},
		{"warm", "How many sandboxes are to be kept waiting.", func(p T) attr.Value { return number(p.Spec.Warm) }},
		{"max_sandboxes", "The most sandboxes that may run at once, or 0 for no bound.", func(p T) attr.Value { return number(p.Spec.MaxSandboxes) }},
		{"snapshot_policy_id", "The policy that rules its sandboxes, if any.", func(p T) attr.Value { return text(p.Spec.SnapshotPolicyID) }},
		{"host_selector", "The labels that its hosts must have.", func(p T) attr.Value { return dictionary(p.Spec.HostSelector) }},
		{"ready", "How many warm sandboxes can be claimed now.", func(p T) attr.Value { return number(p.Status.Ready) }},
		{"in_use", "How many running sandboxes callers hold.", func(p T) attr.Value { return number(p.Status.InUse) }},
	}, rateLimits(func(p T) client.RateLimits { return p.Spec.RateLimits })...))
}

// rateLimits returns the fields that templates and pools share.
func rateLimits[T any](of func(T) client.RateLimits) []field[T] {
	return []field[T]{
		{"max_network_mbps", "The most megabits a second that each sandbox sends, and that it receives, or 0 for no limit.", func(t T) attr.Value { return number(of(t).MaxNetworkMbps) }},
		{"max_disk_mb_per_second", "The most MiB a second that a sandbox reads and writes on each drive, or 0 for no limit.", func(t T) attr.Value { return number(of(t).MaxDiskMBPerSecond) }},
		{"max_disk_iops", "The most operations a second that a sandbox makes on each drive, or 0 for no limit.", func(t T) attr.Value { return number(of(t).MaxDiskIOPS) }},
	}
}

func hosts() datasource.DataSource {
	type T = client.Host
	fields := []field[T]{
		{"id", "The ID.", func(h T) attr.Value { return text(h.ID) }},
		{"hostname", "The machine's own name.", func(h T) attr.Value { return text(h.Hostname) }},
		{"labels", "What a pool's `host_selector` is matched against.", func(h T) attr.Value { return dictionary(h.Labels) }},
		{"ready", "Whether it reports on time and has no fault.", func(h T) attr.Value { return types.BoolValue(h.Ready) }},
		{"cordoned", "Whether it is closed to new sandboxes.", func(h T) attr.Value { return types.BoolValue(h.Cordoned) }},
		{"fault", "Why it cannot start sandboxes, if it cannot.", func(h T) attr.Value { return text(h.Fault) }},
		{"vmm", "`firecracker` or `qemu`.", func(h T) attr.Value { return text(h.Class.VMM) }},
		{"accelerator", "`kvm`, or `tcg` for emulation.", func(h T) attr.Value { return text(h.Class.Accelerator) }},
		{"arch", "The processor's architecture.", func(h T) attr.Value { return text(h.Class.Arch) }},
		{"cpu_count", "The number of CPUs.", func(h T) attr.Value { return number(h.CPUCount) }},
		{"memory_mb", "The memory, in MiB.", func(h T) attr.Value { return number(h.MemoryMB) }},
		{"max_sandboxes", "The most sandboxes that it runs at once.", func(h T) attr.Value { return number(h.MaxSandboxes) }},
	}
	element := schema.NestedAttributeObject{Attributes: attributes(fields)}
	elementType := element.Type().(types.ObjectType)
	return &source{
		kind:        "hosts",
		description: "Lists the cluster's hosts, for example to size a pool by them. It needs an operator's key of the team `default`.",
		attributes: map[string]schema.Attribute{
			"labels": schema.MapAttribute{
				MarkdownDescription: "Lists only the hosts that have all these labels.",
				ElementType:         types.StringType,
				Optional:            true,
				Validators:          []validator.Map{mapvalidator.NoNullValues()},
			},
			"hosts": schema.ListNestedAttribute{MarkdownDescription: "The hosts.", NestedObject: element, Computed: true},
		},
		read: func(ctx context.Context, c *client.Client, req datasource.ReadRequest, diags *diag.Diagnostics) (map[string]attr.Value, error) {
			var labels map[string]string
			diags.Append(req.Config.GetAttribute(ctx, path.Root("labels"), &labels)...)
			all, err := c.Hosts(ctx)
			if err != nil {
				return nil, err
			}
			found := []attr.Value{}
			for _, h := range all {
				if hasAll(h.Labels, labels) {
					found = append(found, types.ObjectValueMust(elementType.AttrTypes, values(fields, h)))
				}
			}
			return map[string]attr.Value{"hosts": types.ListValueMust(elementType, found)}, nil
		},
	}
}

func hasAll(labels, wanted map[string]string) bool {
	for key, value := range wanted {
		if got, ok := labels[key]; !ok || got != value {
			return false
		}
	}
	return true
}
