package state

import (
	"iter"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Standing is what an operator has decided about a host.
type Standing string

// The standings.
const (
	InService Standing = ""
	Cordoned  Standing = "cordoned" // takes no new sandboxes
	Draining  Standing = "draining" // also has its sandboxes moved away, until it is uncordoned
	Removed   Standing = "removed"  // final; what the host still has counts as lost
)

// Find returns a host that was not removed, by its ID or by a hostname that only it has.
func (v HostView) Find(ref string) (found Host, err error) {
	if h, ok := v.Get(ref); ok && h.Standing != Removed {
		return h, nil
	}
	err = notFound("host", ref)
	for h := range v.All() {
		if h.Hostname != ref {
			continue
		}
		if found.ID != "" {
			return Host{}, rpc.Errorf(rpc.Conflict, "hosts %s and %s both have the name %q; give an ID", found.ID, h.ID, ref)
		}
		found, err = h, nil
	}
	return found, err
}

// All yields all hosts that were not removed.
func (v HostView) All() iter.Seq[Host] {
	return func(yield func(Host) bool) {
		for h := range hosts.under(v.txn, byID, "") {
			if h.Standing != Removed && !yield(h) {
				return
			}
		}
	}
}

// In yields the hosts that have a standing other than InService.
func (v HostView) In(s Standing) iter.Seq[Host] { return hosts.where(v.txn, byPhase, string(s)) }

// SetStanding cordons, uncordons, drains or removes a host.
type SetStanding struct {
	Host     string    `json:"host"`
	Standing Standing  `json:"standing"`
	At       time.Time `json:"at,omitzero"`
}

func (c SetStanding) apply(tx *tx) error {
	h, err := tx.view().Hosts().Find(c.Host)
	if err != nil {
		return err
	}
	if err := tx.view().Volumes().CheckNoneOn(h.ID); err != nil && c.Standing == Removed {
		return err
	}
	h.Standing, h.ToldAll = c.Standing, h.ToldAll && c.Standing != InService
	if hosts.put(tx.txn, h); h.Standing == Removed {
		return RemoveMember{h.ID, c.At}.apply(tx)
	}
	return nil
}

// OnHostLossRestore is the value of Policy.OnHostLoss under which sandboxes run with a lease.
const OnHostLossRestore = "restore"

// Restored tells of the last time that a sandbox was set back to an earlier capture.
type Restored struct {
	// Count is how often that has happened.
	Count  int       `json:"count"`
	Reason string    `json:"reason"`
	At     time.Time `json:"at"`
	// StateOf is the instant that the sandbox went back to.
	StateOf time.Time `json:"state_of"`
}

// LastDurable returns the capture that a restore would set the sandbox back to.
func (v View) LastDurable(sb Sandbox) (Capture, bool) {
	if c, ok := v.Capture(sb.Capture); ok && c.Durable() {
		return c, true
	}
	return v.Capture(sb.Fallback)
}

// Restorable reports whether the sandbox has a lease and a capture to be restored from.
func (v View) Restorable(sb Sandbox) bool {
	_, ok := v.LastDurable(sb)
	return ok && sb.Lease > 0 && sb.Phase != Warm
}

// Displaced yields the sandboxes that Warren has paused, and must resume without a request.
func (v View) Displaced() iter.Seq[Sandbox] { return sandboxes.under(v.txn, byPending, "") }

// keepFallback holds on to a sandbox's last durable capture while a later one uploads.
// Pruning would otherwise leave it with nothing in the store.
func (tx *tx) keepFallback(old Sandbox, sb *Sandbox) {
	tx.dropped = append(tx.dropped, old.Fallback)
	if c, ok := tx.view().Capture(sb.Capture); !ok || c.Durable() || sb.Lease == 0 && !c.KeepsFallback {
		sb.Fallback = ""
	} else if before, ok := tx.view().Capture(old.Capture); ok && before.Durable() {
		sb.Fallback = before.ID
	}
}

// advanceFallbacks updates sandboxes' fallbacks when a capture has become durable.
func (tx *tx) advanceFallbacks(c Capture) {
	var owners []string
	for sb := range sandboxes.where(tx.txn, byCapture, c.ID) {
		owners = append(owners, sb.ID)
	}
	// If checkpoints come faster than uploads, only its snapshot still refers to this one.
	for s := range snapshots.where(tx.txn, byCapture, c.ID) {
		owners = append(owners, s.SandboxID)
	}
	for _, id := range owners {
		sb, _ := tx.view().SandboxByID(id)
		fallback, _ := tx.view().Capture(sb.Fallback)
		// One from an earlier run may belong to a past that a rollback has undone.
		if sb.Fallback != "" && (sb.Capture == c.ID || c.CreatedAt.After(sb.RunningSince) && c.CreatedAt.After(fallback.CreatedAt)) {
			sb.Fallback = c.ID
			tx.putSandbox(sb)
		}
	}
}

// SetLease records the lease that a VM runs under. Its host must have a lease before Raft does, and
// lose it after.
type SetLease struct {
	VM    hostrpc.VM    `json:"vm"`
	Lease time.Duration `json:"lease"`
}

func (c SetLease) apply(tx *tx) error {
	sb, err := tx.current(c.VM)
	if err != nil {
		return err
	}
	sb.Lease = c.Lease
	tx.putSandbox(sb)
	return nil
}

// RestoreSandbox gives up on a VM that has ended or whose lease has run out, and leaves its sandbox
// displaced, in its last durable capture.
type RestoreSandbox struct {
	VM hostrpc.VM `json:"vm"`
	// Epoch is new and has no VM. It makes the commit of whatever is in flight fail.
	Epoch  uint64    `json:"epoch"`
	Reason string    `json:"reason"`
	At     time.Time `json:"at"`
}

func (c RestoreSandbox) apply(tx *tx) error {
	sb, err := tx.currentIn(c.VM, Running)
	if err != nil {
		return err
	}
	if !tx.view().Restorable(sb) {
		return ErrStale
	}
	sb.Phase, sb.Dozing, sb.Epoch, sb.PausedAt = Paused, true, c.Epoch, c.At
	tx.setBack(sb, c.Reason, c.At)
	return nil
}

// setBack puts a paused, restorable sandbox into its last durable capture.
func (tx *tx) setBack(sb Sandbox, reason string, at time.Time) {
	c, _ := tx.view().LastDurable(sb)
	sb.Capture, sb.Displaced = c.ID, sb.Dozing
	sb.Restored = Restored{Count: sb.Restored.Count + 1, Reason: reason, At: at, StateOf: c.CreatedAt}
	if c.CreatedAt.Before(sb.CreatedAt) {
		sb.Restored.StateOf = sb.CreatedAt
	}
	tx.putSandbox(sb)
}
