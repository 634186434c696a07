package leader

import (
	"context"
	"errors"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

var errUnconfirmed = rpc.Errorf(rpc.Conflict,
	"this cluster was restored from a backup, and deletes nothing until an admin runs `warren cluster store confirm`")

// ofFormerCluster reports whether the cluster is restored and not confirmed, and the epoch is from
// before the restore. What the backup says of such a run, its deadline included, may be out of date.
func ofFormerCluster(view state.View, epoch uint64) bool {
	return epoch>>epochBits < view.StoreRecord().RestoredTerm
}

// keptUntilConfirmed reports whether a VM must be left alone until the cluster is confirmed: the former
// cluster started it, and it may be the only copy of a sandbox that the record does not have running.
// sb is the record with the VM's ID, if there is one.
func keptUntilConfirmed(view state.View, sb state.Sandbox, vm hostrpc.VM) bool {
	return ofFormerCluster(view, vm.Epoch) && (sb.Epoch != vm.Epoch || sb.Phase == state.Ended)
}

// Confirm lets a restored cluster delete, and takes that right from every other cluster for good.
func (s *Stores) Confirm(ctx context.Context) error {
	if !s.state.View().Unconfirmed() {
		return rpc.Errorf(rpc.Conflict, "there is nothing to confirm: this cluster was not restored from a backup, or is confirmed already")
	}
	host, err := s.anyHost(ctx)
	if err != nil {
		return err
	}
	if _, err := fleet.Repeat(ctx, s.fleet, host, hostrpc.SetCollector, s.state.View().StoreRecord().ClusterStore); err != nil {
		return hostError("take over the store", host, err)
	}
	return s.log.Apply(state.ConfirmRestore{})
}

// anyHost returns a ready host that is known to have the cluster's store.
func (s *Stores) anyHost(ctx context.Context) (string, error) {
	hosts, err := s.fleet.Candidates(ctx, fleet.Need{OrCordoned: true, CaptureFor: func(h fleet.Status) (string, bool) {
		return "", h.Store.Location != "" || !h.Ready()
	}})
	if errors.Is(err, fleet.ErrNoMatch) {
		return "", rpc.Errorf(rpc.Unavailable, "no ready host says which store it has; restart a storage server, so that it runs this release")
	} else if err != nil {
		return "", err
	}
	return hosts[0].ID, nil
}

// StoreState is what the leader knows of the store beyond its record.
type StoreState struct {
	state.StoreRecord
	// Superseded says that a restored cluster has taken the store over from this one.
	Superseded bool
	Full       bool
	// UnknownVMs and UnknownCaptures count what hosts keep only because the cluster is not confirmed.
	UnknownVMs, UnknownCaptures int
}

// State describes the store, by the last reports of the hosts.
func (s *Stores) State() StoreState {
	view := s.state.View()
	st := StoreState{StoreRecord: view.StoreRecord()}
	var current, other bool // which collector hosts see in the store; some look later than others
	for h := range view.Hosts() {
		status := s.fleet.Status(h.ID)
		if !status.Up() {
			continue
		}
		if s.has(status) {
			st.Full = st.Full || status.Store.Full
			current = current || status.Store.Collector == st.Collector
			other = other || status.Store.Collector != st.Collector
		}
		if st.RestoredTerm == 0 {
			continue
		}
		for _, vm := range status.VMs {
			if sb, _ := view.SandboxByID(vm.Sandbox); vm.End == nil && keptUntilConfirmed(view, sb, vm.VM) {
				st.UnknownVMs++
			}
		}
		st.UnknownCaptures += len(unrecorded(view, hostrpc.Report{Captures: status.Captures}))
	}
	st.Superseded = other && !current && st.RestoredTerm == 0
	return st
}
