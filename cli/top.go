package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
)

// topInterval is how often hosts sample a sandbox.
const topInterval = 5 * time.Second

// topMeasures are what `top` can sort by. Each is an amount, so that a large sandbox counts for more than a small one.
var topMeasures = map[string]func(client.LiveUse) float64{
	"cpu":    func(u client.LiveUse) float64 { return u.Sample.CPUPercent * float64(u.Sandbox.CPUCount) },
	"memory": func(u client.LiveUse) float64 { return float64(u.Sample.MemoryUsedBytes) },
	"disk":   func(u client.LiveUse) float64 { return float64(u.Sample.DiskUsedBytes) },
}

var topColumns = []column[client.LiveUse]{
	{"ID", func(u client.LiveUse) any { return u.Sandbox.ID }},
	{"Template", func(u client.LiveUse) any { return cmp.Or(u.Sandbox.TemplateName, u.Sandbox.TemplateID) }},
	{"CPUs", ifSampled(func(u client.LiveUse) string {
		return fmt.Sprintf("%.2f/%d", topMeasures["cpu"](u)/100, u.Sandbox.CPUCount)
	})},
	{"Memory", ifSampled(func(u client.LiveUse) string { return usedOf(u.Sample.MemoryUsedBytes, u.Sample.MemoryTotalBytes) })},
	{"Disk", ifSampled(func(u client.LiveUse) string { return usedOf(u.Sample.DiskUsedBytes, u.Sample.DiskTotalBytes) })},
	{"Metadata", func(u client.LiveUse) any { return metadataCell(u.Sandbox.Metadata) }},
	{"Note", func(u client.LiveUse) any { return brief(u.Error) }},
}

func ifSampled(text func(client.LiveUse) string) func(client.LiveUse) any {
	return func(u client.LiveUse) any {
		if u.Sample == nil {
			return ""
		}
		return text(u)
	}
}

func usedOf(used, total int64) string { return fmt.Sprintf("%d/%dMiB", used>>20, total>>20) }

// top holds the flags of `warren top`.
type top struct {
	*selector
	sort  string
	limit int
	once  bool
}

func topCommand(a *app) *cobra.Command {
	var t top
	cmd := a.remote("top", "Show what running sandboxes use, the busiest first", func(ctx context.Context, _ []string) error {
		live := !t.once && a.output == formatTable && terminal(a.stdout) != nil
		for {
			uses, more, err := t.read(ctx, a.api)
			switch {
			case live && ctx.Err() != nil:
				return nil
			case err != nil:
				return err
			case !live:
				if more {
					a.say("These are the newest %d of more sandboxes. Raise --limit, or select fewer.", len(uses))
				}
				return t.print(a, uses)
			}
			if err := t.draw(a, uses, more); err != nil || !await.Sleep(ctx, topInterval) {
				return err
			}
		}
	})
	cmd.Args = cobra.MatchAll(cmd.Args, func(*cobra.Command, []string) error {
		if topMeasures[t.sort] == nil {
			return errors.New("--sort must be cpu, memory or disk")
		}
		return nil
	})
	cmd.Long = cmd.Short + ".\n\nOn a terminal this refreshes every 5 seconds, until Ctrl-C. Otherwise it prints once."
	flags := cmd.Flags()
	t.selector = newSelector(flags, "sandboxes").withTeams(flags)
	flags.StringVar(&t.sort, "sort", "cpu", "the `measure` to sort by: cpu, memory or disk")
	flags.IntVar(&t.limit, "limit", 1000, "measure at most this `number` of sandboxes, the newest")
	flags.BoolVar(&t.once, "once", false, "print once, also on a terminal")
	return cmd
}

// read returns the sorted use of the newest sandboxes, and whether the limit has left any out.
func (t top) read(ctx context.Context, api *client.Client) (uses []client.LiveUse, more bool, _ error) {
	for token := ""; ; {
		filter := t.sandboxFilter(token)
		filter.Limit = t.limit - len(uses)
		page, err := api.LiveUse(ctx, filter)
		if err != nil {
			return nil, false, err
		}
		uses, token = append(uses, page.Items...), page.NextToken
		if more = token != ""; !more || len(uses) >= t.limit {
			break
		}
	}
	measure := func(u client.LiveUse) float64 {
		if u.Sample == nil {
			return -1
		}
		return topMeasures[t.sort](u)
	}
	slices.SortStableFunc(uses, func(a, b client.LiveUse) int { return cmp.Compare(measure(b), measure(a)) })
	return uses, more, nil
}

func (t top) print(a *app, uses []client.LiveUse) error {
	return printTable(a, uses, withTeamColumn(t.selector, topColumns, func(u client.LiveUse) any { return u.Sandbox.Team }))
}

// draw replaces the screen with the totals, and as many rows as fit.
func (t top) draw(a *app, uses []client.LiveUse, more bool) error {
	var cpus, memory float64
	for _, u := range uses {
		if u.Sample != nil {
			cpus, memory = cpus+topMeasures["cpu"](u)/100, memory+topMeasures["memory"](u)
		}
	}
	which := "Running"
	if more {
		which = "The newest (see --limit)"
	}
	// Long lines are cut off and not wrapped, or the first rows would scroll away.
	const clearScreen, cutLines, wrapLines = "\x1b[H\x1b[2J", "\x1b[?7l", "\x1b[?7h"
	_, err := fmt.Fprintf(a.stdout, "%s%s: %d   CPUs in use: %.2f   Memory in use: %s   %s\n\n",
		clearScreen+cutLines, which, len(uses), cpus, humanize.IBytes(uint64(memory)), time.Now().Format(time.TimeOnly))
	defer func() { _, _ = fmt.Fprint(a.stdout, wrapLines) }() // the next write reports a failure
	rows := max(int(sizeOf(terminal(a.stdout)).Rows)-4, 1)
	return errors.Join(err, t.print(a, uses[:min(len(uses), rows)]))
}
