package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/warren-vm/warren/controlplane/client"
)

// quotaFields gives each field of a quota its flag and its column.
var quotaFields = []struct {
	flag, title, what string
	of                func(*client.Resources) *int
}{
	{"sandboxes", "Sandboxes", "running sandboxes", func(r *client.Resources) *int { return &r.Sandboxes }},
	{"cpus", "CPUs", "CPUs of running sandboxes", func(r *client.Resources) *int { return &r.CPUCount }},
	{"memory-mb", "Memory-MB", "MiB of memory of running sandboxes", func(r *client.Resources) *int { return &r.MemoryMB }},
	{"paused", "Paused", "paused sandboxes", func(r *client.Resources) *int { return &r.PausedSandboxes }},
	{"snapshots", "Snapshots", "snapshots", func(r *client.Resources) *int { return &r.Snapshots }},
	{"templates", "Templates", "templates", func(r *client.Resources) *int { return &r.Templates }},
	{"disk-mb", "Disk-MB", "MiB of disk of sandboxes, snapshots, templates and volumes", func(r *client.Resources) *int { return &r.DiskMB }},
}

// quotaFlags returns a function that sets the fields whose flags were given.
func quotaFlags(flags *pflag.FlagSet) func(*client.Resources) {
	var given client.Resources
	for _, f := range quotaFields {
		flags.IntVar(f.of(&given), "max-"+f.flag, 0, "the most "+f.what+"; 0 is no limit")
	}
	return func(quota *client.Resources) {
		for _, f := range quotaFields {
			if flags.Changed("max-" + f.flag) {
				*f.of(quota) = *f.of(&given)
			}
		}
	}
}

func teamCommand(a *app) *cobra.Command {
	type T = client.Team
	columns := []column[T]{{"Name", func(t T) any { return t.Spec.Name }}}
	for _, f := range quotaFields {
		columns = append(columns, column[T]{f.title, func(t T) any {
			if limit := *f.of(&t.Spec.Quota); limit > 0 {
				return fmt.Sprintf("%d/%d", *f.of(&t.Usage), limit)
			}
			return *f.of(&t.Usage)
		}})
	}

	var setNew, setChanged func(*client.Resources)
	create := a.remote("create TEAM", "Add a team", func(ctx context.Context, args []string) error {
		spec := client.TeamSpec{Name: args[0]}
		setNew(&spec.Quota)
		t, err := a.api.CreateTeam(ctx, spec)
		if err != nil {
			return err
		}
		return a.result(t, t.Spec.Name)
	})
	setNew = quotaFlags(create.Flags())
	update := a.remote("update TEAM", "Change a team's quota", func(ctx context.Context, args []string) error {
		t, err := a.api.Team(ctx, args[0])
		if setChanged(&t.Spec.Quota); err == nil {
			t, err = a.api.UpdateTeam(ctx, args[0], t.Spec)
		}
		if err != nil {
			return withListHint(err, "team list")
		}
		return printItem(a, t, columns)
	})
	setChanged = quotaFlags(update.Flags())
	get := a.remote("get [TEAM]", "Show a team's usage and quota, by default your own", func(ctx context.Context, args []string) error {
		if len(args) == 0 {
			me, err := a.api.WhoAmI(ctx)
			if err != nil {
				return err
			}
			args = []string{me.Team}
		}
		t, err := a.api.Team(ctx, args[0])
		if err != nil {
			return err
		}
		return printItem(a, t, columns)
	})
	remove := removeCommand(a, "delete TEAM", "Delete a team that has nothing left but keys",
		(*client.Client).DeleteTeam, "team list", "name", "%s")
	return group("team", "Manage teams and their quotas", create, listCommand(a, "teams", columns, (*client.Client).Teams), get, update, remove)
}

func keyCommand(a *app) *cobra.Command {
	type T = client.Key
	columns := []column[T]{
		{"ID", func(k T) any { return k.ID }},
		{"Team", func(k T) any { return k.Team }},
		{"Name", func(k T) any { return k.Name }},
		{"Role", func(k T) any { return k.Role }},
		{"Created", func(k T) any { return k.CreatedAt }},
		{"Expires", func(k T) any { return k.ExpiresAt }},
	}
	var team, role string
	var ttl seconds
	create := a.remote("create [NAME]", "Make an API key, and print it this once", func(ctx context.Context, args []string) error {
		k, err := a.api.CreateKey(ctx, client.CreateKeyRequest{Team: team, Name: append(args, "")[0], Role: client.Role(role), TTLSeconds: int(ttl)})
		if err != nil {
			return err
		}
		return a.result(k, k.Secret)
	})
	create.Flags().StringVar(&role, "role", string(client.RoleUser), "user, operator or admin")
	create.Flags().Var(&ttl, "ttl", "the time until the key expires (default never)")
	list := listCommand(a, "keys", columns, func(c *client.Client, ctx context.Context) ([]T, error) { return c.Keys(ctx, team) })
	for _, cmd := range []*cobra.Command{create, list} {
		cmd.Flags().StringVar(&team, "team", "", "another team's `name`, for the cluster's admins")
	}
	whoami := a.remote("whoami", "Show the key in use", func(ctx context.Context, _ []string) error {
		k, err := a.api.WhoAmI(ctx)
		if err != nil {
			return err
		}
		return printItem(a, k, columns)
	})
	revoke := removeCommand(a, "revoke ID", "End a key, at once",
		(*client.Client).RevokeKey, "key list", "id", "%s")
	return group("key", "Manage API keys", create, list, whoami, revoke)
}

func auditCommand(a *app) *cobra.Command {
	const page = 1000
	type T = client.AuditEntry
	var f client.AuditFilter
	var limit int
	cmd := a.remote("audit", "Show who asked for which changes, newest first", func(ctx context.Context, _ []string) error {
		var entries []T
		for more := true; more; more = f.NextToken != "" && len(entries) < limit {
			f.Limit = min(page, limit-len(entries))
			got, err := a.api.Audit(ctx, f)
			if err != nil {
				return err
			}
			entries, f.NextToken = append(entries, got.Items...), got.NextToken
		}
		return printTable(a, entries, []column[T]{
			{"Time", func(e T) any { return e.At }},
			{"Request", func(e T) any { return e.RequestID }},
			{"Key", func(e T) any { return e.KeyID }},
			{"Name", func(e T) any { return e.KeyName }},
			{"Method", func(e T) any { return e.Method }},
			{"Path", func(e T) any { return e.Path }},
			{"Status", func(e T) any { return e.Status }},
			{"Made", func(e T) any { return brief(e.Made) }},
		})
	})
	cmd.Flags().StringVar(&f.Team, "team", "", "another team's `name`, for the cluster's admins")
	cmd.Flags().IntVarP(&limit, "limit", "n", 100, "the `number` of entries")
	return cmd
}
