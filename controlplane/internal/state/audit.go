package state

import (
	"cmp"
	"fmt"
	"iter"
	"math"
	"slices"
	"time"
)

// MaxAudited bounds the audit log of all teams together. It is part of what a stored log means.
const MaxAudited = 100_000

// AuditEntry is one call that asked for a change. It holds nothing of the request's body or query.
type AuditEntry struct {
	// Seq counts the entries of all teams from 1. The command sets it.
	Seq     uint64    `json:"seq,omitempty"`
	At      time.Time `json:"at"`
	Request string    `json:"request"`
	Key     string    `json:"key"`
	KeyName string    `json:"key_name,omitempty"`
	Method  string    `json:"method"`
	Path    string    `json:"path"`
	// Made names what the call made.
	Made   string `json:"made,omitempty"`
	Status int    `json:"status"`
}

// AuditRun is entries that were recorded together, oldest first. Each team has two streams of them,
// so that the traffic of its sandboxes does not push out the changes to its keys and templates.
type AuditRun struct {
	Team    string       `json:"team"`
	Routine bool         `json:"routine,omitempty"`
	Entries []AuditEntry `json:"entries"`
}

func (r AuditRun) stream() string { return fmt.Sprintf("audit/%s/%t/", r.Team, r.Routine) }

func auditKey(stream string, seq uint64) string { return fmt.Sprintf("%s%020d", stream, seq) }

// Counters of the entries. Each stream has one too, under its name.
const (
	auditedCounter = "audited"
	// auditSeqCounter can be counted again from the runs, since the newest is never dropped.
	auditSeqCounter = "audit sequence"
)

var auditRuns = table[AuditRun]{name: "audit", id: func(r *AuditRun) string { return auditKey(r.stream(), r.Entries[0].Seq) }}

// Audit yields the team's entries from before the sequence number, newest first. Zero is now.
func (v TeamView) Audit(team string, before uint64) iter.Seq[AuditEntry] {
	before = cmp.Or(before, math.MaxUint64)
	return func(yield func(AuditEntry) bool) {
		for {
			// Runs do not overlap, so the next is the newer of the two streams' next.
			var next []AuditEntry
			for _, routine := range []bool{false, true} {
				stream := AuditRun{Team: team, Routine: routine}.stream()
				for r := range auditRuns.from(v.txn, byID, auditKey(stream, before-1), false) {
					if r.stream() == stream && (next == nil || r.Entries[0].Seq > next[0].Seq) {
						next = r.Entries
					}
					break
				}
			}
			if next == nil {
				return
			}
			for _, e := range slices.Backward(next) {
				if e.Seq < before && !yield(e) {
					return
				}
			}
			before = next[0].Seq
		}
	}
}

// RecordAudit appends to the audit log. The longest stream makes room.
type RecordAudit struct {
	Runs []AuditRun `json:"runs"`
}

func (c RecordAudit) apply(tx *tx) error {
	seq := tx.view().counted(auditSeqCounter)
	for _, r := range c.Runs {
		if len(r.Entries) == 0 {
			continue
		}
		r.Entries = slices.Clone(r.Entries)
		for i := range r.Entries {
			seq++
			r.Entries[i].Seq = uint64(seq)
		}
		for tx.view().counted(auditedCounter) > max(0, MaxAudited-len(r.Entries)) {
			longest := slices.MaxFunc(slices.Collect(counters.under(tx.txn, byID, "audit/")), func(a, b counter) int { return cmp.Compare(a.n, b.n) })
			oldest, _ := auditRuns.first(tx.txn, byID+"_prefix", longest.key)
			auditRuns.delete(tx.txn, oldest)
			tx.count(longest.key, -len(oldest.Entries))
			tx.count(auditedCounter, -len(oldest.Entries))
		}
		auditRuns.put(tx.txn, r)
		tx.countAudit(r)
	}
	return nil
}

func (tx *tx) countAudit(r AuditRun) {
	tx.count(r.stream(), len(r.Entries))
	tx.count(auditedCounter, len(r.Entries))
	tx.count(auditSeqCounter, max(0, int(r.Entries[len(r.Entries)-1].Seq)-tx.view().counted(auditSeqCounter)))
}
