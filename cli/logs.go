package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
)

const (
	followInterval = time.Second
	// logEntries is the most that client.SandboxLog returns.
	logEntries = 1000
)

func logsCommand(a *app) *cobra.Command {
	var follow, entrypoint bool
	filter := client.RecordFilter{SandboxFilter: client.SandboxFilter{Metadata: map[string]string{}}}
	cmd := a.remote("logs [SANDBOX]", "Show what a sandbox has run, and why it ended", func(ctx context.Context, args []string) error {
		switch {
		case len(args) == 0:
			return a.searchLogs(ctx, filter)
		case entrypoint:
			return a.entrypointOutput(ctx, args[0], follow)
		case follow:
			return withListHint(a.followLog(ctx, args[0]), "ls --all")
		}
		entries, err := a.readLog(ctx, args[0])
		if err != nil {
			return withListHint(err, "ls --all")
		}
		return a.result(entries, logLines(entries)...)
	})
	cmd.Args = cobra.MatchAll(cmd.Args, func(_ *cobra.Command, args []string) error {
		switch searches := len(filter.Metadata) > 0 || filter.Cause != ""; {
		case len(args) == 0 && !searches:
			return errors.New("SANDBOX is missing; give it, or search with --metadata or --cause")
		case searches && (len(args) > 0 || follow || entrypoint):
			return errors.New("--metadata and --cause search, and go with no SANDBOX, --follow or --entrypoint")
		}
		return nil
	})
	cmd.Long = cmd.Short + ".\n\nThe log has the sandbox's events, the start and end of each command, kills for lack of memory, and where it\n" +
		"connected to, but no command's output. It outlives the sandbox, by default for 7 days. With --metadata or --cause,\n" +
		"the command shows the logs of the newest sandboxes that match."
	cmd.Example = "  warren logs --metadata job=7 --cause oom"
	flags := cmd.Flags()
	flags.BoolVarP(&follow, "follow", "f", false, "go on until the sandbox ends; JSON is then one object a line")
	flags.BoolVar(&entrypoint, "entrypoint", false, "show the entrypoint's output instead; with --follow, exit with its code")
	flags.Var(pairs(filter.Metadata), "metadata", "search for the sandboxes with this label (repeatable)")
	flags.StringVar(&filter.Cause, "cause", "", "search by `cause`: oom, deleted, timeout, workload or platform")
	flags.IntVar(&filter.Limit, "limit", 20, "the most `sandboxes` that a search shows")
	return cmd
}

// readLog tells the user if it leaves entries out.
func (a *app) readLog(ctx context.Context, id string) ([]client.LogEntry, error) {
	entries, err := a.api.SandboxLog(ctx, id)
	if len(entries) == logEntries {
		a.say("These are the last %d entries of the log of %s. The API has any earlier ones.", logEntries, id)
	}
	return entries, err
}

// searchLogs prints the records that match, each with its log.
func (a *app) searchLogs(ctx context.Context, filter client.RecordFilter) error {
	type logged struct {
		client.Record
		Log []client.LogEntry `json:"log"`
	}
	found, most := []logged{}, filter.Limit
	var lines, notes []string
	for more := true; more; {
		page, err := a.api.Records(ctx, filter)
		if err != nil {
			return err
		}
		notes, filter.NextToken, more = append(notes, page.Missing...), page.NextToken, page.NextToken != ""
		for _, r := range page.Items {
			if len(found) == most {
				notes, more = append(notes, fmt.Sprintf("More than %d sandboxes match. Narrow the search, or raise --limit.", most)), false
				break
			}
			entries, err := a.readLog(ctx, r.ID)
			if err != nil {
				return err
			}
			found = append(found, logged{r, entries})
			lines = append(append(lines, "", escape(fmt.Sprintf("== %s  %s  %s", r.ID, r.State, pairs(r.Metadata)))), logLines(entries)...)
		}
	}
	if len(found) == 0 {
		notes = append(notes, "No sandbox matches.")
	}
	for i, note := range notes {
		if !slices.Contains(notes[:i], note) {
			a.say("%s", note)
		}
	}
	return a.result(found, lines[min(1, len(lines)):]...)
}

func logLines(entries []client.LogEntry) (lines []string) {
	for _, e := range entries {
		lines = append(lines, logLine(e))
	}
	return lines
}

// followLog prints new entries until the sandbox ends. It reads the whole log each time, because a
// rollback or a resume can add entries with earlier times.
func (a *app) followLog(ctx context.Context, id string) error {
	shown := map[string]bool{}
	for {
		sb, err := a.api.Record(ctx, id) // before the log, so that an ended sandbox's log is complete
		if err != nil {
			return err
		}
		entries, err := a.api.SandboxLog(ctx, id)
		if err != nil {
			return err
		}
		for _, e := range entries {
			line := logLine(e)
			if shown[line] {
				continue
			}
			if shown[line] = true; a.output == formatJSON {
				err = json.NewEncoder(a.stdout).Encode(e)
			} else {
				err = a.result(nil, line)
			}
			if err != nil {
				return err
			}
		}
		if sb.State == client.SandboxEnded {
			return nil
		}
		if !await.Sleep(ctx, followInterval) {
			return ctx.Err()
		}
	}
}

func logLine(e client.LogEntry) string {
	line := fmt.Sprintf("%s  %-5s  %s", e.Timestamp.Local().Format("2006-01-02T15:04:05.000Z07:00"), e.Level, e.Message)
	for _, name := range slices.Sorted(maps.Keys(e.Fields)) {
		value := e.Fields[name]
		if value == "" || name == "logger" {
			continue
		}
		if strings.ContainsAny(value, " \"\n") {
			value = strconv.Quote(value)
		}
		line += " " + name + "=" + value
	}
	return escape(line)
}
