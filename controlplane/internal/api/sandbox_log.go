package api

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/archive"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// maxLogPage bounds the entries of one answer, whatever its limit.
const maxLogPage = 10_000

type sandboxLogEntry struct {
	Timestamp time.Time         `json:"timestamp"`
	Level     string            `json:"level"`
	Message   string            `json:"message"`
	Fields    map[string]string `json:"fields"`
}

func logEntry(at time.Time, level, logger, message string, fields map[string]string) sandboxLogEntry {
	e := sandboxLogEntry{at.UTC(), level, message, map[string]string{"logger": logger}}
	maps.Copy(e.Fields, fields)
	return e
}

// sandboxLog returns the first entries of a sandbox's log that wanted accepts, from one of its ends.
func (a e2bAPI) sandboxLog(r request, backward bool, limit int64, wanted func(sandboxLogEntry) bool) ([]sandboxLogEntry, error) {
	s, reader, gathered, err := a.recorded(r)
	if err != nil {
		return nil, err
	}
	most := int(min(limit, maxLogPage))
	steps, items := reader.History(s, backward, most, func(e hostrpc.Event) bool { return wanted(eventEntry(s, e)) })
	record := wireRecord(reader, gathered, s)
	entries := slices.Concat(lifeEntries(record, steps), egressEntries(items))

	var events []hostrpc.Event
	for _, item := range items {
		if events = append(events, item.Events...); item.Omitted > 0 {
			entries = append(entries, logEntry(item.At, "warn", "sandbox", "Events came too fast to be kept", map[string]string{"count": strconv.Itoa(item.Omitted)}))
		}
	}
	// A running guest also knows what it did before its first record, and whether its entrypoint was ever started.
	if sb, _ := reader.View.SandboxByID(s.ID); !gathered.Silent[sb.Host] || a.Fleet.Status(sb.Host).Up() {
		journal, err := observe(r.Context(), a.api, sb, hostrpc.Journal)
		if events = append(events, journal...); err != nil {
			entries = append(entries, missingEntry(record, "The guest does not answer, so its latest commands may be missing."))
		}
	}
	// A rollback brings back a guest's journal, so one event can come twice.
	type identity struct {
		at       int64
		pid      int
		end, oom bool
	}
	seen := map[identity]bool{}
	for _, e := range events {
		if id := (identity{e.At.UnixNano(), e.PID, e.Exit != nil, e.OutOfMemory}); !seen[id] {
			seen[id], entries = true, append(entries, eventEntry(s, e))
		}
	}

	entries = slices.DeleteFunc(entries, func(e sandboxLogEntry) bool { return !wanted(e) })
	if slices.SortStableFunc(entries, func(a, b sandboxLogEntry) int { return a.Timestamp.Compare(b.Timestamp) }); backward {
		slices.Reverse(entries)
	}
	for i := range entries {
		entries[i].Timestamp = entries[i].Timestamp.Truncate(time.Millisecond)
	}
	return entries[:min(len(entries), most)], reader.Err()
}

func missingEntry(record client.Record, what string) sandboxLogEntry {
	return logEntry(record.CreatedAt, "warn", "sandbox", "The log is incomplete", map[string]string{"reason": what})
}

// lifeEntries tell of the sandbox's creation, its steps and its end.
func lifeEntries(record client.Record, steps []archive.Step) (entries []sandboxLogEntry) {
	add := func(at time.Time, level, message string, fields map[string]string) {
		entries = append(entries, logEntry(at, level, "sandbox", message, fields))
	}
	created := map[string]string{"template": cmp.Or(record.TemplateName, record.TemplateID)}
	if record.ParentID != "" {
		created["parent"] = record.ParentID
	}
	add(record.CreatedAt, "info", "Sandbox created", created)
	for _, what := range record.Missing {
		entries = append(entries, missingEntry(record, what))
	}
	for _, step := range steps {
		switch step.Kind {
		case archive.Paused:
			add(step.At, "info", "Sandbox paused", nil)
		case archive.Resumed:
			add(step.At, "info", "Sandbox resumed", nil)
		case archive.RolledBack:
			add(step.At, "info", "Sandbox rolled back", map[string]string{"snapshot": step.Snapshot})
		case archive.Restored:
			add(step.At, "warn", "Sandbox restored from its last durable checkpoint",
				map[string]string{"reason": step.Restored.Reason, "stateOf": step.Restored.StateOf.Format(time.RFC3339Nano)})
		}
	}
	if end := record.End; end != nil {
		level := "info"
		if cause := state.Cause(end.Cause); cause == state.WorkloadFault || cause == state.PlatformFault {
			level = "error"
		}
		add(end.At, level, "Sandbox ended", map[string]string{
			"cause": end.Cause, "reason": end.Reason, "cpuSeconds": fmt.Sprint(record.CPUSeconds),
			"peakMemoryMB": strconv.Itoa(record.PeakMemoryMB), "oomKills": strconv.Itoa(record.OOMKills),
		})
	}
	return entries
}

func eventEntry(s archive.Subject, e hostrpc.Event) sandboxLogEntry {
	fields := map[string]string{"pid": strconv.Itoa(e.PID)}
	switch {
	case e.Skipped:
		return logEntry(s.CreatedAt, "info", "sandbox", "The image's ENTRYPOINT and CMD were not run, since the entrypoint was not asked for", map[string]string{"command": e.Command})
	case e.OutOfMemory:
		if fields["command"] = e.Command; e.PID == 0 {
			clear(fields)
		}
		if e.Kills > 0 {
			fields["kills"] = strconv.Itoa(e.Kills)
		}
		return logEntry(e.At, "error", "process", "Process killed for lack of memory", fields)
	case e.Exit == nil:
		fields["command"] = e.Command
		return logEntry(e.At, "info", "process", "Process started", fields)
	}
	level := "info"
	if fields["exitCode"] = strconv.Itoa(e.Exit.Code); e.Exit.Code != 0 {
		fields["error"], level = e.Exit.Error, "warn"
	}
	return logEntry(e.At, level, "process", "Process ended", fields)
}

// egressEntries has one for each line of each run's egress log, with the line's latest figures.
func egressEntries(items []archive.Item) (entries []sandboxLogEntry) {
	type lineOfRun struct {
		epoch uint64
		line  hostrpc.EgressLine
	}
	places := map[lineOfRun]int{}
	for _, item := range items {
		for _, line := range item.Egress {
			e, id := logEntry(line.At, "info", "egress", "Egress "+line.String(), nil), lineOfRun{item.Epoch, line.Subject()}
			if line.Protocol == "" && line.Reason != "" { // a notice about the log itself
				e = logEntry(line.At, "warn", "egress", "The egress log is incomplete", map[string]string{"reason": line.Reason})
			} else if line.Denied {
				e.Level = "warn"
			}
			if place, ok := places[id]; ok {
				entries[place] = e
			} else {
				places[id], entries = len(entries), append(entries, e)
			}
		}
	}
	return entries
}
