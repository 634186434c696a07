package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
)

const formatCSV format = "csv"

// formatOrCSV is the value of an --output that also takes csv.
type formatOrCSV struct{ *format }

func (f formatOrCSV) Set(s string) error {
	if format(s) == formatCSV {
		*f.format = formatCSV
	} else if f.format.Set(s) != nil {
		return errors.New("want table, json or csv")
	}
	return nil
}

func usageCommand(a *app) *cobra.Command {
	var q client.UsageQuery
	cmd := a.remote("usage", "Add up what sandboxes have used, by team, template or metadata", func(ctx context.Context, _ []string) error {
		report, err := a.api.Usage(ctx, q)
		if err != nil {
			return err
		}
		// Each form has these sentences itself, but programs read JSON and CSV.
		var notes string
		for _, line := range report.Missing {
			if a.output == formatCSV || a.output == formatJSON {
				a.say("%s", line)
			}
			notes += "\nIncomplete: " + escape(line)
		}
		if a.output == formatCSV {
			_, err := io.WriteString(a.stdout, usageCSV(report))
			return err
		}
		rows := [][]any{{strings.ToUpper(strings.TrimPrefix(report.By, "metadata.")), "SANDBOX-HOURS", "CPU-SECONDS", "MEMORY-GIB-HOURS", "STORED"}}
		for _, u := range report.Items {
			rows = append(rows, []any{
				u.Key, fmt.Sprintf("%.3f", u.SandboxSeconds/3600), fmt.Sprintf("%.1f", u.CPUSeconds), fmt.Sprintf("%.3f", u.MemoryMBSeconds/1024/3600),
				strings.ReplaceAll(humanize.IBytes(uint64(u.StoredBytes)), " ", ""),
			})
		}
		return a.result(report, align(rows)+notes)
	})
	cmd.Long = cmd.Short + ".\n\nRunning, paused and ended sandboxes count, each for the part that lies inside the window. Memory is what they\n" +
		"were configured with. Stored bytes are what their pauses and snapshots hold now."
	cmd.Example = "  warren usage --by metadata.job --since 7d --output csv"
	flags := cmd.Flags()
	flags.StringVar(&q.By, "by", "team", "the `groups`: team, template or metadata.KEY")
	flags.StringVar(&q.Since, "since", "24h", "the window's `start`: a duration before now, such as 90m or 7d, or a time in RFC 3339")
	flags.StringVar(&q.Until, "until", "", "the window's `end`, in the same forms (default now)")
	flags.StringVar(&q.Team, "team", "", "only this `team`; by default a cluster admin sees all teams, and others their own")
	flags.VarP(formatOrCSV{&a.output}, "output", "o", "table, json or csv")
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{"table", "json", "csv"}, cobra.ShellCompDirectiveNoFileComp)) // the flag exists
	return cmd
}

// usageCSV has what the figures lack in every row, so that no sorting or filtering parts it from them.
func usageCSV(report client.UsageReport) string {
	items, missing := report.Items, ""
	if len(report.Missing) > 0 {
		if missing = csvText(strings.Join(report.Missing, " ")); len(items) == 0 {
			items = []client.UsageItem{{}}
		}
	}
	var out strings.Builder
	out.WriteString("key,sandbox_seconds,cpu_seconds,memory_mb_seconds,stored_bytes,missing\n")
	number := func(x float64) string { return strconv.FormatFloat(x, 'f', -1, 64) }
	for _, u := range items {
		fmt.Fprintf(&out, "%s,%s,%s,%s,%d,%s\n", csvText(u.Key), number(u.SandboxSeconds), number(u.CPUSeconds), number(u.MemoryMBSeconds), u.StoredBytes, missing)
	}
	return out.String()
}

// csvText returns a cell that no spreadsheet runs as a formula, and no terminal as an escape sequence. It is always
// quoted, because spreadsheets in some countries split at a semicolon, which encoding/csv leaves bare.
func csvText(text string) string {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		lines[i] = escape(line)
	}
	text = strings.Join(lines, "\n")
	if strings.IndexAny(strings.TrimLeftFunc(text, unicode.IsSpace), "=+-@'＝＋－＠") == 0 {
		text = "'" + text
	}
	return `"` + strings.ReplaceAll(text, `"`, `""`) + `"`
}
