package api

import (
	"cmp"
	"encoding/json"
	"maps"
	"math"
	"slices"
	"strings"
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

func (a e2bAPI) e2bLogs(r request) (reply, error) {
	start, badStart := r.number("start", 0)
	limit, badLimit := r.number("limit", maxSandboxLogEntries)
	if err := cmp.Or(badStart, badLimit); err != nil {
		return reply{}, err
	}
	entries, err := a.sandboxLog(r, false, limit, func(e sandboxLogEntry) bool { return e.Timestamp.UnixMilli() >= start })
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
	entries, err := a.sandboxLog(r, direction == "backward", limit, func(e sandboxLogEntry) bool {
		at := e.Timestamp.UnixMilli()
		return at >= from && at <= to && slices.Index(logLevels, e.Level) >= least && strings.Contains(e.Message, query.Get("search"))
	})
	return ok(map[string]any{"logs": entries}), err
}
