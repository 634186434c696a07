package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
)

func listCommand[T any](a *app, plural string, columns []column[T], list func(*client.Client, context.Context) ([]T, error)) *cobra.Command {
	cmd := a.remote("list", "List "+plural, func(ctx context.Context, _ []string) error {
		items, err := list(a.api, ctx)
		if err != nil {
			return err
		}
		return printTable(a, items, columns)
	})
	cmd.Aliases = []string{"ls"}
	return cmd
}

func getCommand[T any](a *app, noun string, columns []column[T], get func(*client.Client, context.Context, string) (T, error)) *cobra.Command {
	return a.remote("get "+strings.ToUpper(noun), "Show one "+noun+", by ID or name", func(ctx context.Context, args []string) error {
		item, err := get(a.api, ctx, args[0])
		if err != nil {
			return withListHint(err, noun+" list")
		}
		return printItem(a, item, columns)
	})
}

// removeCommand makes a command that removes the one thing that its argument names. lister is the command
// that shows what exists. The argument is printed in the format done, or in JSON under the key.
func removeCommand(a *app, use, short string, remove func(*client.Client, context.Context, string) error, lister, key, done string) *cobra.Command {
	return a.remote(use, short, func(ctx context.Context, args []string) error {
		if err := remove(a.api, ctx, args[0]); err != nil {
			return withListHint(err, lister)
		}
		return a.result(map[string]string{key: args[0]}, fmt.Sprintf(done, args[0]))
	})
}

func poolCommand(a *app) *cobra.Command {
	type T = client.Pool
	columns := []column[T]{
		{"ID", func(p T) any { return p.ID }},
		{"Name", func(p T) any { return p.Spec.Name }},
		{"Template", func(p T) any { return p.Spec.TemplateID }},
		{"Warm", func(p T) any { return fmt.Sprintf("%d/%d", p.Status.Ready, p.Spec.Warm) }},
		{"In-use", func(p T) any { return p.Status.InUse }},
		{"Max", func(p T) any { return limitCell(p.Spec.MaxSandboxes) }},
		{"Policy", func(p T) any { return p.Spec.SnapshotPolicyID }},
		{"Rate-limits", func(p T) any { return rateLimitsCell(p.Spec.RateLimits) }},
		{"Hosts", func(p T) any { return pairs(p.Spec.HostSelector) }},
	}
	return group("pool", "Inspect pools",
		listCommand(a, "pools", columns, (*client.Client).Pools),
		getCommand(a, "pool", columns, (*client.Client).Pool))
}

func policyCommand(a *app) *cobra.Command {
	type T = client.SnapshotPolicy
	columns := []column[T]{
		{"ID", func(p T) any { return p.ID }},
		{"Name", func(p T) any { return p.Spec.Name }},
		{"Interval", func(p T) any { return p.Spec.Interval }},
		{"Keep-last", func(p T) any { return limitCell(p.Spec.KeepLast) }},
		{"Max-age", func(p T) any { return p.Spec.MaxAge }},
		{"Pause-after-idle", func(p T) any { return p.Spec.PauseAfterIdle }},
		{"Wait-durable", func(p T) any { return !p.Spec.QuickPause }},
		{"On-host-loss", func(p T) any { return p.Spec.OnHostLoss }},
	}
	return group("policy", "Inspect snapshot policies",
		listCommand(a, "snapshot policies", columns, (*client.Client).SnapshotPolicies),
		getCommand(a, "policy", columns, (*client.Client).SnapshotPolicy))
}

// limitCell shows a limit, where zero means none.
func limitCell(n int) any {
	if n == 0 {
		return ""
	}
	return n
}

func clusterCommand(a *app) *cobra.Command {
	verify := a.remote("verify", "Check that everything referred to is in the store, whole", func(ctx context.Context, _ []string) error {
		r, err := a.api.Verify(ctx)
		if err != nil {
			return err
		}
		read := fmt.Sprintf("Read %d captures, %d layers, %s", r.Captures, r.Layers, mib(r.Bytes))
		if len(r.Problems) == 0 {
			return a.result(r, read+": all whole.")
		}
		rows := [][]any{{"CAPTURE", "USED-BY", "OBJECT", "PROBLEM"}}
		for _, p := range r.Problems {
			rows = append(rows, []any{p.CaptureID, strings.Join(p.UsedBy, ", "), p.Object, p.Message})
		}
		if err := a.result(r, read+".", align(rows)); err != nil {
			return err
		}
		return fmt.Errorf("missing or damaged objects: %d\nPut them back from a backup of the store, or delete what uses them", len(r.Problems))
	})
	collect := a.remote("collect", "Delete from the store what nothing refers to, without the grace period", func(ctx context.Context, _ []string) error {
		r, err := a.api.Collect(ctx)
		if err != nil {
			return err
		}
		return a.result(r, fmt.Sprintf("Deleted %d objects, %s.", r.Objects, mib(r.Bytes)))
	})
	return group("cluster", "Manage the nodes, backups and the store",
		nodesCommand(a), joinTokenCommand(a), removeNodeCommand(a), backupCommand(a), restoreCommand(a), storeCommand(a), verify, collect)
}
