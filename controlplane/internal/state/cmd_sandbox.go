package state

import (
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// ErrStale refuses a command about a run or a phase that the sandbox has left.
var ErrStale = rpc.Errorf(rpc.Conflict, "the sandbox changed during the call")

// CheckRoom says whether the pool of the team's template, if any, has room for more running sandboxes.
func (v PoolView) CheckRoom(team, templateID string, more int) error {
	if p, ok := v.OfTemplate(team, templateID); ok && p.MaxSandboxes > 0 && View(v).Count(p, Running)+more > p.MaxSandboxes {
		return rpc.Errorf(rpc.Busy, "pool %q is at its limit of %d running sandboxes", p.Name, p.MaxSandboxes)
	}
	return nil
}

// current returns the sandbox if it has not ended and vm is its present or last run.
func (tx *tx) current(vm hostrpc.VM) (Sandbox, error) {
	sb, ok := tx.view().SandboxByID(vm.Sandbox)
	switch {
	case !ok:
		return sb, notFound("sandbox", vm.Sandbox)
	case sb.Phase == Ended:
		return sb, endedError(sb)
	case sb.Epoch != vm.Epoch:
		return sb, ErrStale
	}
	return sb, nil
}

func (tx *tx) currentIn(vm hostrpc.VM, phase Phase) (Sandbox, error) {
	sb, err := tx.current(vm)
	if err == nil && sb.Phase != phase {
		err = ErrStale
	}
	return sb, err
}

// AddSandboxes records sandboxes whose VMs have started, warm or running.
type AddSandboxes struct {
	Sandboxes []Sandbox `json:"sandboxes"`
	// ForkOf is the sandbox whose ancestry they share, if they are forks.
	ForkOf string `json:"fork_of,omitempty"`
	// Shared, if set, holds what all of them have in common, and their own records leave out.
	Shared *SharedByForks `json:"shared,omitempty"`
}

// SharedByForks is the part of a sandbox's record that can be large, and that a fork's children share.
type SharedByForks struct {
	Origin
	Settings
}

// AddForks returns the command that records a fork's children, with their settings only once.
func AddForks(parent string, children []Sandbox) AddSandboxes {
	c := AddSandboxes{ForkOf: parent, Shared: &SharedByForks{children[0].Origin, children[0].Settings}}
	for _, sb := range children {
		sb.Origin, sb.Settings, sb.ForkOf = Origin{}, Settings{}, parent
		c.Sandboxes = append(c.Sandboxes, sb)
	}
	return c
}

func (c AddSandboxes) apply(tx *tx) error {
	source, _ := tx.view().SandboxByID(c.ForkOf)
	for _, sb := range c.Sandboxes {
		if c.Shared != nil {
			sb.Origin, sb.Settings = c.Shared.Origin, c.Shared.Settings
		}
		if c.ForkOf != "" {
			sb.Snapshot = source.Snapshot
		} else if !snapshots.has(tx.txn, byID, sb.Snapshot) {
			sb.Snapshot = ""
		}
		if err := tx.admit(sb); err != nil {
			return err
		}
		tx.putSandbox(sb)
	}
	return nil
}

func (tx *tx) admit(sb Sandbox) error {
	if sandboxes.has(tx.txn, byID, sb.ID) || tx.view().Members().Removed(sb.Host) {
		return ErrStale
	}
	if err := tx.needCapture(sb.Capture); err != nil {
		return err
	}
	if sb.Phase != Warm {
		return tx.view().Pools().CheckRoom(sb.Team, sb.TemplateID, 1)
	}
	t, _ := templates.first(tx.txn, byID, sb.TemplateID)
	if _, ok := tx.view().Pools().OfTemplate(sb.Team, sb.TemplateID); !ok || t.Active.ID != sb.BuildID {
		return ErrStale
	}
	return nil
}

// ClaimSandbox replaces a warm sandbox's record with that of the same VM in its owner's hands.
type ClaimSandbox struct {
	Sandbox Sandbox `json:"sandbox"`
}

func (c ClaimSandbox) apply(tx *tx) error {
	if _, err := tx.currentIn(c.Sandbox.VM(), Warm); err != nil {
		return ErrStale
	}
	if err := tx.view().Pools().CheckRoom(c.Sandbox.Team, c.Sandbox.TemplateID, 1); err != nil {
		return err
	}
	tx.putSandbox(c.Sandbox)
	return nil
}

// SetDeadline moves a sandbox's deadline.
type SetDeadline struct {
	VM       hostrpc.VM `json:"vm"`
	Deadline time.Time  `json:"deadline"`
}

func (c SetDeadline) apply(tx *tx) error {
	sb, err := tx.current(c.VM)
	if err != nil {
		return err
	}
	sb.Deadline = c.Deadline
	tx.putSandbox(sb)
	return nil
}

// SetEgress replaces a sandbox's outbound rules.
type SetEgress struct {
	VM     hostrpc.VM `json:"vm"`
	Egress Egress     `json:"egress"`
}

func (c SetEgress) apply(tx *tx) error {
	sb, err := tx.current(c.VM)
	if err != nil {
		return err
	}
	sb.Egress = c.Egress
	tx.putSandbox(sb)
	return nil
}

// PauseSandbox records that a VM ended in a capture.
type PauseSandbox struct {
	VM      hostrpc.VM `json:"vm"`
	Capture Capture    `json:"capture"`
	Dozing  bool       `json:"dozing,omitempty"`
	// Displaced asks for a dozing sandbox to be woken as soon as it can be.
	Displaced bool `json:"displaced,omitempty"`
	Idle      bool `json:"idle,omitempty"`
}

func (c PauseSandbox) apply(tx *tx) error {
	sb, err := tx.currentIn(c.VM, Running)
	if err != nil {
		return err
	}
	tx.addCapture(c.Capture)
	sb.Displaced, sb.Idle = c.Displaced, c.Idle
	sb.Phase, sb.Dozing, sb.Capture, sb.PausedAt = Paused, c.Dozing, c.Capture.ID, c.Capture.CreatedAt
	tx.putSandbox(sb)
	return nil
}

// KeepPaused turns a dozing sandbox into an ordinary paused one.
type KeepPaused struct {
	VM hostrpc.VM `json:"vm"`
	At time.Time  `json:"at,omitzero"`
}

func (c KeepPaused) apply(tx *tx) error {
	sb, err := tx.currentIn(c.VM, Paused)
	if err != nil {
		return err
	}
	sb.Dozing, sb.RetainedSince = false, c.At
	tx.putSandbox(sb)
	return nil
}

// RunSandbox gives a sandbox a new VM that has started: a resume, or a rollback if Snapshot is set.
type RunSandbox struct {
	// VM is the run before.
	VM       hostrpc.VM `json:"vm"`
	Run      Run        `json:"run"`
	Snapshot string     `json:"snapshot,omitempty"`
	// Lineage is the sandbox's after a rollback.
	Lineage  Lineage   `json:"lineage,omitempty"`
	Deadline time.Time `json:"deadline"`
	At       time.Time `json:"at"`
}

func (c RunSandbox) apply(tx *tx) error {
	sb, err := tx.current(c.VM)
	if err != nil {
		return err
	}
	if tx.view().Members().Removed(c.Run.Host) {
		return ErrStale
	}
	if sb.Phase == Paused {
		if err := tx.view().Pools().CheckRoom(sb.Team, sb.TemplateID, 1); err != nil {
			return err
		}
		sb.CheckpointedAt = sb.CheckpointedAt.Add(c.At.Sub(sb.PausedAt))
	}
	if c.Snapshot != "" {
		s, err := tx.view().Snapshot(sb.Team, c.Snapshot)
		if err != nil {
			return err
		}
		sb.Capture, sb.Snapshot, sb.RootTemplateID, sb.BuildID = s.Capture, s.ID, s.RootTemplateID, s.BuildID
		sb.CheckpointedAt, sb.Lineage = c.At, c.Lineage
	}
	sb.Phase, sb.Dozing, sb.Run = Running, false, c.Run
	sb.Deadline, sb.RunningSince, sb.PausedAt = c.Deadline, c.At, time.Time{}
	tx.putSandbox(sb)
	return nil
}

// EndSandbox ends a sandbox for a cause that concerns one run of it.
type EndSandbox struct {
	VM   hostrpc.VM `json:"vm"`
	End  End        `json:"end"`
	Keep Keep       `json:"keep,omitzero"`
}

func (c EndSandbox) apply(tx *tx) error {
	sb, err := tx.current(c.VM)
	if err != nil {
		return err
	}
	tx.endKeeping(sb, c.End, c.Keep)
	return nil
}

// DeleteSandbox ends a sandbox at its owner's wish, whichever run it is in. One that a fault has
// ended can be deleted too, once.
type DeleteSandbox struct {
	Team string    `json:"team"`
	ID   string    `json:"id"`
	At   time.Time `json:"at"`
}

// CheckDelete says whether DeleteSandbox would succeed.
func (v View) CheckDelete(team, id string) error {
	_, err := v.deletable(team, id)
	return err
}

func (v View) deletable(team, id string) (Sandbox, error) {
	sb, err := v.Sandbox(team, id)
	if err == nil {
		return sb, nil
	}
	if sb, _ = v.SandboxByID(id); sb.Team == team && (sb.End.Cause == WorkloadFault || sb.End.Cause == PlatformFault) && !sb.End.Acknowledged {
		return sb, nil
	}
	return Sandbox{}, err
}

func (c DeleteSandbox) apply(tx *tx) error {
	sb, err := tx.view().deletable(c.Team, c.ID)
	if err != nil {
		return err
	}
	if sb.Phase == Ended {
		sb.End.Acknowledged = true
		tx.putSandbox(sb)
		return nil
	}
	tx.endSandbox(sb, End{Cause: Deleted, Reason: "its owner deleted it", At: c.At})
	return nil
}
