package storage

import (
	"context"
	"errors"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

var errUnconfirmed = rpc.Errorf(rpc.Conflict,
	"this cluster was restored from a backup, and deletes nothing until an admin runs `warren cluster store confirm`")

// Confirm lets a restored cluster delete, and takes that right from every other cluster for good.
func (o *Owner) Confirm(ctx context.Context) error {
	if !o.term.View().Unconfirmed() {
		return rpc.Errorf(rpc.Conflict, "there is nothing to confirm: this cluster was not restored from a backup, or is confirmed already")
	}
	hosts, err := o.hostsWithStore(ctx)
	if err != nil {
		return err
	}
	host := hosts[0].ID
	if _, err := fleet.Repeat(ctx, o.term.Fleet, host, hostrpc.SetCollector, o.term.View().StoreRecord().ClusterStore); err != nil {
		return term.HostError("take over the store", host, err)
	}
	return o.term.Log.Apply(state.ConfirmRestore{})
}

// needStore is for work that any host can do that is known to have the cluster's store.
func needStore(avoid []string) fleet.Need {
	return fleet.Need{OrCordoned: true, Avoid: avoid, CaptureFor: func(h fleet.Status) (string, bool) {
		return "", h.Store.Location != "" || !h.Ready()
	}}
}

// hostsWithStore returns some ready hosts that suit needStore.
func (o *Owner) hostsWithStore(ctx context.Context, avoid ...string) ([]fleet.Status, error) {
	hosts, err := o.term.Fleet.Candidates(ctx, needStore(avoid))
	if errors.Is(err, fleet.ErrNoMatch) {
		return nil, rpc.Errorf(rpc.Unavailable, "no ready host says which store it has; restart a storage server, so that it runs this release")
	}
	return hosts, err
}

// StoreState is what the leader knows of the store beyond its record.
type StoreState struct {
	state.StoreRecord
	// Superseded says that a restored cluster has taken the store over from this one.
	Superseded bool
	Full       bool
	// UnknownVMs and UnknownCaptures count what hosts keep only because the cluster is not confirmed.
	UnknownVMs, UnknownCaptures int
	// UncountedHosts may keep more, since they are down or have not listed their VMs to this leader.
	UncountedHosts int
}

// State describes the store, by the last reports of the hosts.
func (o *Owner) State() StoreState {
	view := o.term.View()
	st := StoreState{StoreRecord: view.StoreRecord()}
	var current, other bool // which collector hosts see in the store; some look later than others
	for h := range view.Hosts().All() {
		status := o.term.Fleet.Status(h.ID)
		if status.Up() && o.has(status) {
			st.Full = st.Full || status.Store.Full
			current = current || status.Store.Collector == st.Collector
			other = other || status.Store.Collector != st.Collector
		}
		if st.RestoredTerm == 0 || h.Standing == state.Removed {
			continue
		}
		if kept, known := o.vms.CountKept(view, h.ID); known && status.Up() {
			st.UnknownVMs += kept
			st.UnknownCaptures += len(unrecorded(view, hostrpc.Report{Captures: status.Captures}))
		} else {
			st.UncountedHosts++
		}
	}
	st.Superseded = other && !current && st.RestoredTerm == 0
	return st
}
