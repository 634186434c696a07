package api

import (
	"cmp"
	"encoding/json"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const maxSandboxLogEntries = 1000

var logLevels = []string{"debug", "info", "warn", "error"}

// leastLevel returns the place in logLevels of the query's level.
func (r request) leastLevel() (int, error) {
	least := slices.Index(logLevels, cmp.Or(r.URL.Query().Get("level"), "debug"))
	if least < 0 {
		return 0, invalidf("level must be one of %s", strings.Join(logLevels, ", "))
	}
	return least, nil
}

type sandboxLogEntry struct {
	Timestamp time.Time         `json:"timestamp"`
	Level     string            `json:"level"`
	Message   string            `json:"message"`
	Fields    map[string]string `json:"fields"`
}

// sandboxLog joins what the sandbox's record says of its life with its guest's journal, oldest first.
func (a e2bAPI) sandboxLog(r request) ([]sandboxLogEntry, error) {
	sb, found := a.Store.View().SandboxByID(r.param("id"))
	if !found || sb.Team != r.team || sb.Phase == state.Warm {
		return nil, rpc.Errorf(rpc.NotFound, "sandbox %.100q was not found", r.param("id"))
	}
	entries := []sandboxLogEntry{}
	add := func(at time.Time, level, logger, message string, fields map[string]string) {
		if !at.IsZero() {
			e := sandboxLogEntry{at.UTC().Truncate(time.Millisecond), level, message, map[string]string{"logger": logger}}
			maps.Copy(e.Fields, fields)
			entries = append(entries, e)
		}
	}
	add(sb.CreatedAt, "info", "sandbox", "Sandbox created", map[string]string{"template": cmp.Or(sb.TemplateName, sb.TemplateID)})
	if sb.RunningSince.After(sb.CreatedAt) {
		add(sb.RunningSince, "info", "sandbox", "Sandbox resumed", nil)
	}
	add(sb.Restored.At, "warn", "sandbox", "Sandbox restored from its last durable checkpoint",
		map[string]string{"reason": sb.Restored.Reason, "stateOf": sb.Restored.StateOf.Format(time.RFC3339Nano)})
	add(sb.PausedAt, "info", "sandbox", "Sandbox paused", nil)
	level := "info"
	if sb.End.Cause == state.WorkloadFault || sb.End.Cause == state.PlatformFault {
		level = "error"
	}
	add(sb.End.At, level, "sandbox", "Sandbox ended", map[string]string{"cause": string(sb.End.Cause), "reason": sb.End.Reason})

	events, err := observe(r.Context(), a.api, sb, hostrpc.Journal)
	for _, e := range events {
		if e.Skipped {
			add(sb.CreatedAt, "info", "sandbox", "The image's ENTRYPOINT and CMD were not run, since the entrypoint was not asked for", map[string]string{"command": e.Command})
			continue
		}
		fields := map[string]string{"pid": strconv.Itoa(e.PID)}
		if e.Exit == nil {
			fields["command"] = e.Command
			add(e.At, "info", "process", "Process started", fields)
			continue
		}
		if fields["exitCode"], level = strconv.Itoa(e.Exit.Code), "info"; e.Exit.Code != 0 {
			fields["error"], level = e.Exit.Error, "warn"
		}
		add(e.At, level, "process", "Process ended", fields)
	}
	slices.SortStableFunc(entries, func(a, b sandboxLogEntry) int { return a.Timestamp.Compare(b.Timestamp) })
	return entries, err
}

func (a e2bAPI) e2bLogs(r request) (reply, error) {
	start, badStart := r.number("start", 0)
	limit, badLimit := r.number("limit", maxSandboxLogEntries)
	if err := cmp.Or(badStart, badLimit); err != nil {
		return reply{}, err
	}
	entries, err := a.sandboxLog(r)
	entries = slices.DeleteFunc(entries, func(e sandboxLogEntry) bool { return e.Timestamp.UnixMilli() < start })
	entries = entries[:min(int64(len(entries)), limit)]
	lines := make([]map[string]any, len(entries))
	for i, e := range entries {
		line := maps.Clone(e.Fields)
		line["level"], line["message"] = e.Level, e.Message
		text, _ := json.Marshal(line) // a map of strings
		lines[i] = map[string]any{"timestamp": e.Timestamp, "line": string(text)}
	}
	return ok(map[string]any{"logs": lines, "logEntries": entries}), err
}

func (a e2bAPI) e2bLogsV2(r request) (reply, error) {
	query := r.URL.Query()
	direction := query.Get("direction")
	least, badLevel := r.leastLevel()
	from, to := int64(0), int64(math.MaxInt64)
	var err error
	switch direction {
	case "backward":
		to, err = r.number("cursor", to)
	case "forward", "":
		from, err = r.number("cursor", from)
	default:
		err = invalidf("direction must be forward or backward")
	}
	limit, badLimit := r.number("limit", maxSandboxLogEntries)
	if err = cmp.Or(badLevel, err, badLimit); err != nil {
		return reply{}, err
	}
	entries, err := a.sandboxLog(r)
	entries = slices.DeleteFunc(entries, func(e sandboxLogEntry) bool {
		at := e.Timestamp.UnixMilli()
		return at < from || at > to || slices.Index(logLevels, e.Level) < least || !strings.Contains(e.Message, query.Get("search"))
	})
	if direction == "backward" {
		slices.Reverse(entries)
	}
	return ok(map[string]any{"logs": entries[:min(int64(len(entries)), limit)]}), err
}
