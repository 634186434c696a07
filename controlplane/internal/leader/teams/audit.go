package teams

import (
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
)

const (
	// auditDelay gathers routine entries into one commit, off the path of the calls that made them.
	auditDelay = 100 * time.Millisecond
	// maxUnrecorded is the number of waiting entries at which a caller commits them itself.
	maxUnrecorded = 4096
)

// auditor holds the entries that are not in Raft yet.
type auditor struct {
	// recording is held through a commit, which keeps the entries in order. It is taken before mu.
	recording sync.Mutex
	// waiting receives when there are entries.
	waiting chan struct{}

	mu      sync.Mutex
	runs    []state.AuditRun
	entries int
}

// Audit adds to the team's audit log. An entry that is not routine is committed before it returns.
func (o *Owner) Audit(team string, routine bool, e state.AuditEntry) {
	a := o.auditor
	a.mu.Lock()
	var run *state.AuditRun
	for i, r := range slices.Backward(a.runs) {
		if r.Team == team {
			run = &a.runs[i]
			break
		}
	}
	if run != nil && run.Routine == routine {
		run.Entries = append(run.Entries, e)
	} else {
		a.runs = append(a.runs, state.AuditRun{Team: team, Routine: routine, Entries: []state.AuditEntry{e}})
	}
	a.entries++
	full := a.entries >= maxUnrecorded
	a.mu.Unlock()

	if !routine || full || o.term.Ctx.Err() != nil {
		o.RecordAudit()
		return
	}
	await.Nudge(a.waiting)
}

// RecordAudit commits the entries that wait. If it cannot, they are left only in this node's log.
func (o *Owner) RecordAudit() {
	a := o.auditor
	a.recording.Lock()
	defer a.recording.Unlock()
	a.mu.Lock()
	runs, entries := a.runs, a.entries
	a.runs, a.entries = nil, 0
	a.mu.Unlock()
	if entries == 0 {
		return
	}
	if err := o.term.Log.Apply(state.RecordAudit{Runs: runs}); err != nil {
		o.term.Logger.Warn("cannot record entries of the audit log", "entries", entries, "error", err)
	}
}

// auditRegularly is the duty that commits routine entries, for the last time when the term ends.
func (o *Owner) auditRegularly() {
	for over := false; !over; o.RecordAudit() {
		select {
		case <-o.auditor.waiting:
			await.Sleep(o.term.Ctx, auditDelay)
		case <-o.term.Ctx.Done():
			over = true
		}
	}
}
