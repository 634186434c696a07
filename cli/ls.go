package cli

import (
	"cmp"
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
)

// defaultRecordLimit bounds a listing with ended sandboxes, of which a week leaves millions.
const defaultRecordLimit = 1000

// listed is one row of `warren ls`.
type listed struct {
	client.Sandbox
	// Record is set in a listing that includes ended sandboxes.
	Record *client.Record `json:"record,omitempty"`
}

// ls holds the flags of `warren ls`.
type ls struct {
	*selector
	cause      string
	limit      int
	all, quiet bool
}

func lsCommand(a *app) *cobra.Command {
	var l ls
	cmd := a.remote("ls", "List sandboxes", func(ctx context.Context, _ []string) error {
		if (l.all || l.cause != "") && len(l.states) == 0 {
			l.states = []string{string(client.SandboxRunning), string(client.SandboxPaused), string(client.SandboxEnded)}
		}
		rows, err := l.read(ctx, a)
		if err != nil {
			return err
		}
		return l.print(a, rows)
	})
	cmd.Aliases = []string{"list"}
	flags := cmd.Flags()
	l.selector = newSelector(flags, "sandboxes").withTeams(flags)
	flags.StringSliceVar(&l.states, "state", nil, "only these `states`: running, paused, ended (default running,paused)")
	flags.StringVar(&l.cause, "cause", "", "only those that ended for this `cause`: deleted, timeout, workload or platform; or oom, for those with a kill for memory")
	flags.IntVar(&l.limit, "limit", 0, "list at most this `number`, the newest (default all, but only 1000 of those that were deleted or ended long ago)")
	flags.BoolVarP(&l.all, "all", "a", false, "include sandboxes that have ended, with the reason, unless --state is given")
	flags.BoolVarP(&l.quiet, "quiet", "q", false, "print only IDs")
	return cmd
}

// read joins two listings. That of sandboxes has their settings, and that of records has those that are gone.
func (l ls) read(ctx context.Context, a *app) (rows []listed, _ error) {
	var more bool
	if l.cause == "" {
		sandboxes, err := firstPages(l.limit, &more, func(token string) (client.Page[client.Sandbox], error) {
			return a.api.Sandboxes(ctx, l.sandboxFilter(token))
		})
		if err != nil {
			return nil, err
		}
		for _, sb := range sandboxes {
			rows = append(rows, listed{Sandbox: sb})
		}
	}
	if l.cause != "" || slices.Contains(l.states, string(client.SandboxEnded)) {
		var missing []string
		records, err := firstPages(cmp.Or(l.limit, defaultRecordLimit), &more, func(token string) (client.Page[client.Record], error) {
			page, err := a.api.Records(ctx, client.RecordFilter{SandboxFilter: l.sandboxFilter(token), Cause: l.cause})
			missing = append(missing, page.Missing...)
			return client.Page[client.Record]{Items: page.Items, NextToken: page.NextToken}, err
		})
		if err != nil {
			return nil, err
		}
		for _, line := range slices.Compact(slices.Sorted(slices.Values(missing))) {
			a.say("%s", line)
		}
		rows = withRecords(rows, records)
	}
	if l.limit > 0 && len(rows) > l.limit {
		rows, more = rows[:l.limit], true
	}
	if more {
		a.say("Older sandboxes may match too. Raise --limit, or select fewer.")
	}
	return rows, nil
}

// firstPages is allPages that stops at limit items, unless that is 0. It sets more if it leaves any out.
func firstPages[T any](limit int, more *bool, get func(token string) (client.Page[T], error)) ([]T, error) {
	count := 0
	return allPages(func(token string) (client.Page[T], error) {
		page, err := get(token)
		if room := limit - count; limit > 0 && len(page.Items) >= room {
			*more = *more || len(page.Items) > room || page.NextToken != ""
			page = client.Page[T]{Items: page.Items[:room]}
		}
		count += len(page.Items)
		return page, err
	})
}

// withRecords gives each row its record, and adds a row for each of the other records.
func withRecords(rows []listed, records []client.Record) []listed {
	index := map[string]int{}
	for i, row := range rows {
		index[row.ID] = i
	}
	for _, r := range records {
		if i, ok := index[r.ID]; ok {
			rows[i].Record = &r
			continue
		}
		rows = append(rows, listed{Record: &r, Sandbox: client.Sandbox{
			ID: r.ID, Team: r.Team, TemplateID: r.TemplateID, TemplateName: r.TemplateName, State: r.State, Host: r.Host,
			CPUCount: r.CPUCount, MemoryMB: r.MemoryMB, DiskMB: r.DiskMB, Metadata: r.Metadata, CreatedAt: r.CreatedAt, End: r.End,
		}})
	}
	slices.SortStableFunc(rows, func(a, b listed) int { return b.CreatedAt.Compare(a.CreatedAt) })
	return rows
}

func (l ls) print(a *app, rows []listed) error {
	if l.quiet {
		ids := []string{}
		for _, row := range rows {
			ids = append(ids, row.ID)
		}
		return a.result(ids, ids...)
	}
	var columns []column[listed]
	for _, c := range sandboxColumns {
		columns = append(columns, column[listed]{c.title, func(row listed) any { return c.value(row.Sandbox) }})
	}
	killed := func(row listed) any {
		if row.Record == nil || row.Record.OOMKills == 0 {
			return ""
		}
		return brief(cmp.Or(row.Record.OOMCommand, "a process"))
	}
	if slices.ContainsFunc(rows, func(row listed) bool { return killed(row) != "" }) {
		columns = append(columns, column[listed]{"Killed-for-memory", killed})
	}
	return printTable(a, rows, withTeamColumn(l.selector, columns, func(row listed) any { return row.Team }))
}
