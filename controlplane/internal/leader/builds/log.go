package builds

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
)

// Bounds on the logs in the leader's memory. Raft keeps only the end of a finished build's.
const (
	maxLogBytes     = 2 << 20
	entryBytes      = 64 // what an entry costs besides its text
	maxFinishedLogs = 64
	maxBuildText    = 64 << 10
	titlePrefix     = "==> "
)

// LogEntry is one line of a build's log.
type LogEntry struct {
	At time.Time
	// Step is empty if it is not known.
	Step, Text string
}

// buildLog only grows, so an offset in it stays valid. It is safe for concurrent use.
type buildLog struct {
	mu      sync.Mutex
	entries []LogEntry
	bytes   int
	end     []byte
	grown   await.Signal
}

// add appends lines. Past the limit only titles are, though all count for the log's end.
func (b *buildLog) add(step string, title bool, lines ...string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, text := range lines {
		if title {
			text = titlePrefix + text
		}
		if b.end = append(append(b.end, text...), '\n'); len(b.end) > 2*maxBuildText {
			b.end = append(b.end[:0], b.end[len(b.end)-maxBuildText:]...)
		}
		full := b.bytes > maxLogBytes
		if b.bytes += len(text) + entryBytes; !full || title {
			b.entries = append(b.entries, LogEntry{term.Now(), step, text})
		}
		if !full && b.bytes > maxLogBytes {
			b.entries = append(b.entries, LogEntry{term.Now(), step, titlePrefix + "the log is full; only the titles of steps follow"})
		}
	}
	b.grown.Raise()
}

func (b *buildLog) tail() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return tail(string(b.end))
}

func tail(s string) string { return strings.ToValidUTF8(s[max(0, len(s)-maxBuildText):], "\uFFFD") }

func (b *buildLog) from(offset, limit int) ([]LogEntry, <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(page(b.entries, offset, limit)), b.grown.Next()
}

func page(entries []LogEntry, offset, limit int) []LogEntry {
	entries = entries[min(offset, len(entries)):]
	return entries[:min(limit, len(entries))]
}

// buildLogs holds the logs of the builds that run, and of the last to finish.
type buildLogs struct {
	mu    sync.Mutex
	byID  map[string]*buildLog
	order []string
}

// open returns a build's log, which is new if there is none.
func (ls *buildLogs) open(view state.View, buildID string) *buildLog {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if log := ls.byID[buildID]; log != nil {
		return log
	}
	if ls.byID == nil {
		ls.byID = map[string]*buildLog{}
	}
	running := map[string]bool{}
	for t := range view.Templates().Building() {
		running[t.Attempt.ID] = true
	}
	ls.order = slices.DeleteFunc(ls.order, func(id string) bool {
		old := len(ls.byID) > len(running)+maxFinishedLogs && !running[id]
		if old {
			delete(ls.byID, id)
		}
		return old
	})
	ls.byID[buildID], ls.order = &buildLog{}, append(ls.order, buildID)
	return ls.byID[buildID]
}

func (ls *buildLogs) find(buildID string) *buildLog {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	return ls.byID[buildID]
}

// BuildLog returns up to limit entries of a build's log, from offset on. If there are none and the
// build runs, it waits for some, or for the build's end, until ctx ends. The log of a build that was
// read as finished is complete.
func (o *Owner) BuildLog(ctx context.Context, t state.Template, b state.Build, offset, limit int) []LogEntry {
	log := o.buildLogs.find(b.ID)
	if log == nil && !b.FinishedAt.IsZero() {
		var entries []LogEntry
		for line := range strings.Lines(b.Log) {
			entries = append(entries, LogEntry{At: b.FinishedAt, Text: strings.TrimSuffix(line, "\n")})
		}
		return page(entries, offset, limit)
	} else if log == nil {
		log = o.buildLogs.open(o.term.View(), b.ID)
	}
	for {
		changed := o.term.Store.Changed()
		running := isBuilding(o.term.View(), t.Team, t.ID, b.ID)
		entries, grown := log.from(offset, limit)
		if len(entries) > 0 || !running {
			return entries
		}
		select {
		case <-grown:
		case <-changed:
		case <-ctx.Done():
			return nil
		case <-o.term.Ctx.Done():
			return nil
		}
	}
}
