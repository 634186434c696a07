package cli

import (
	"context"
	"encoding/json"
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

const followInterval = time.Second

func logsCommand(a *app) *cobra.Command {
	var follow, entrypoint bool
	cmd := a.remote("logs SANDBOX", "Show what a sandbox has run, and why it ended", func(ctx context.Context, args []string) error {
		if entrypoint {
			return a.entrypointOutput(ctx, args[0], follow)
		}
		if follow {
			return withListHint(a.followLog(ctx, args[0]), "ls --all")
		}
		entries, err := a.api.SandboxLog(ctx, args[0])
		if err != nil {
			return withListHint(err, "ls --all")
		}
		var lines []string
		for _, e := range entries {
			lines = append(lines, logLine(e))
		}
		return a.result(entries, lines...)
	})
	cmd.Long = cmd.Short + ".\n\nThe log has the sandbox's events and the start and end of each command, but no command's output."
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on until the sandbox ends; JSON is then one object a line")
	cmd.Flags().BoolVar(&entrypoint, "entrypoint", false, "show the entrypoint's output instead; with --follow, exit with its code")
	return cmd
}

// followLog prints new entries until the sandbox ends. It reads the whole log each time, because a
// rollback or a resume can add entries with earlier times.
func (a *app) followLog(ctx context.Context, id string) error {
	shown := map[string]bool{}
	for {
		sb, err := a.api.Sandbox(ctx, id) // before the log, so that an ended sandbox's log is complete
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
