package state

import (
	"iter"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// This file holds how long a paused sandbox is kept.

const byRetention = "retention"

// RetainedUntil returns when a paused sandbox ends. It is zero for one that has no retention, and for
// one that runs as far as its owner is concerned.
func (s Sandbox) RetainedUntil() time.Time {
	if s.Phase != Paused || s.Dozing || s.PausedRetention == 0 {
		return time.Time{}
	}
	if s.RetainedSince.After(s.PausedAt) {
		return s.RetainedSince.Add(s.PausedRetention)
	}
	return s.PausedAt.Add(s.PausedRetention)
}

func retentionKeys(s *Sandbox) []string {
	if until := s.RetainedUntil(); !until.IsZero() {
		return []string{timeKey(until)}
	}
	return nil
}

// SandboxesByRetention yields the paused sandboxes that have a retention, the first to end first.
func (v View) SandboxesByRetention() iter.Seq[Sandbox] {
	return sandboxes.under(v.txn, byRetention, "")
}

// SetPausedRetention replaces a sandbox's retention, which then counts from At at the earliest.
type SetPausedRetention struct {
	VM hostrpc.VM `json:"vm"`
	// Retention is 0 to keep the sandbox until it is deleted.
	Retention time.Duration `json:"retention"`
	At        time.Time     `json:"at"`
}

func (c SetPausedRetention) apply(tx *tx) error {
	sb, err := tx.current(c.VM)
	if err != nil {
		return err
	}
	sb.PausedRetention, sb.RetainedSince = c.Retention, c.At
	tx.putSandbox(sb)
	return nil
}
