package ledger

import (
	"context"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Sweeper serves hostrpc's methods for the sweeper, one call at a time. The zero value has no session.
type Sweeper struct {
	mu      sync.Mutex
	session string
	ledger  *ledger
	usedAt  time.Time
}

// Open serves hostrpc.OpenLedger.
func (s *Sweeper) Open(ctx context.Context, store Store, session string) (hostrpc.OpenLedgerReply, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ledger = nil // so that two are never in memory
	l := newLedger(store)
	if err := l.load(ctx); err != nil {
		return hostrpc.OpenLedgerReply{}, err
	}
	s.session, s.ledger, s.usedAt = session, l, time.Now()
	return hostrpc.OpenLedgerReply{AuditedAt: l.auditedAt}, nil
}

// take runs f if the step is the next.
func (s *Sweeper) take(step hostrpc.LedgerStep, f func(*ledger) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ledger == nil || step != (hostrpc.LedgerStep{Session: s.session, Number: s.ledger.step + 1}) {
		return rpc.Errorf(rpc.NotFound, "step %d of session %.80q is not the next on this host", step.Number, step.Session)
	}
	defer func() { s.usedAt = time.Now() }()
	s.ledger.step++
	return f(s.ledger)
}

// Update serves hostrpc.UpdateLedger. An update that is refused ends the session.
func (s *Sweeper) Update(u hostrpc.LedgerUpdate) error {
	return s.take(u.LedgerStep, func(l *ledger) error {
		err := l.update(u)
		if err != nil {
			s.ledger = nil
		}
		return err
	})
}

// Audit serves hostrpc.Audit.
func (s *Sweeper) Audit(ctx context.Context, req hostrpc.AuditRequest) error {
	return s.take(req.LedgerStep, func(l *ledger) error { return l.audit(ctx, req.Now) })
}

// Needed tells what a root or a pin needed as of one sweep.
type Needed struct{ sweep *sweep }

// Capture reports whether the capture is needed.
func (n Needed) Capture(id string) bool {
	return n.sweep.isRoot(id) || n.sweep.pinned[CaptureFolder+id]
}

// Layer reports whether the layer is needed.
func (n Needed) Layer(id LayerID) bool { return n.sweep.users[id] > 0 || n.sweep.pinned[id.name()] }

// Sweep serves hostrpc.Sweep. If it succeeds it calls done, which must not keep its argument.
func (s *Sweeper) Sweep(ctx context.Context, req hostrpc.SweepRequest, done func(Needed)) (result hostrpc.SweepResult, err error) {
	err = s.take(req.LedgerStep, func(l *ledger) error {
		sweep := &sweep{ledger: l, SweepRequest: req}
		if err := sweep.run(ctx); err != nil {
			return err
		}
		result = sweep.result
		done(Needed{sweep})
		return nil
	})
	return result, err
}

// CloseIfIdle frees the ledger's memory if no call has come for that long, as when another host has become the sweeper.
func (s *Sweeper) CloseIfIdle(limit time.Duration) {
	if s.mu.TryLock() {
		defer s.mu.Unlock()
		if time.Since(s.usedAt) > limit {
			s.ledger = nil
		}
	}
}
