package vms

import (
	"bytes"
	"encoding/json"
	"errors"
	"reflect"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// maxRuleUpdates bounds the calls that a change of a pool's rules has in flight.
const maxRuleUpdates = 16

// SettingsOf returns what the sandbox's host is told of its settings. Starts, claims and updates all
// send this, so it is the one place to pass on a new setting.
func SettingsOf(view state.View, sb state.Sandbox) hostrpc.Settings {
	s := hostrpc.Settings{TemplateID: sb.TemplateID, Env: sb.Env, Egress: launch.EgressOf(view, sb), Lease: sb.Lease, Entrypoint: sb.Entrypoint}
	s.RateLimits = launch.RateLimitsOf(view, sb)
	for _, m := range sb.Mounts {
		s.Mounts = append(s.Mounts, hostrpc.Mount{Volume: m.Volume, Path: m.Path})
	}
	return s
}

// NeedsUpdate reports whether a VM whose record changes from was to sb must be told.
func (o *Owner) NeedsUpdate(was, sb state.Sandbox) bool {
	// An earlier leader may have given the VM another caller's settings, and died before its commit.
	if !o.term.Made(sb.Epoch) || o.isUnsynced(sb.ID) {
		return true
	}
	// What the host would be sent is compared, so that an empty value equals a missing one.
	view := o.term.View()
	before, errBefore := json.Marshal(SettingsOf(view, was))
	after, errAfter := json.Marshal(SettingsOf(view, sb))
	return errBefore != nil || errAfter != nil || !bytes.Equal(before, after)
}

// Update gives a locked sandbox's VM the settings in sb. It records nothing, and refuses new rules that need a
// proxy which the host lacks.
func (o *Owner) Update(sb state.Sandbox) error {
	if recorded, _ := o.term.View().SandboxByID(sb.ID); launch.NeedsProxy(sb.Egress) && !reflect.DeepEqual(sb.Egress, recorded.Egress) {
		if has, err := o.hasProxy(sb.Host); err != nil {
			return err
		} else if !has {
			return launch.ErrNoProxy
		}
	}
	_, err := o.send(sb, hostrpc.UpdateRequest{})
	return err
}

// send updates a VM, with the options in req. If its pool has come to need a proxy that its host lacks, the VM loses
// its network until the host has one, and enforced is false. Rules on domains alone are sent, since such a host
// enforces them by address.
func (o *Owner) send(sb state.Sandbox, req hostrpc.UpdateRequest) (enforced bool, err error) {
	s := SettingsOf(o.term.View(), sb)
	if enforced = s.Egress.Forwarding == nil; !enforced {
		if enforced, err = o.hasProxy(sb.Host); err != nil {
			return false, err
		} else if !enforced {
			s.Egress = launch.NoEgress()
		}
	}
	req.VM, req.Settings = sb.VM(), s
	_, err = term.Call(o.term, sb.Host, hostrpc.Update, req)
	return enforced, err
}

// hasProxy reports whether the host has the egress proxy. A new leader waits for the host's first report.
func (o *Owner) hasProxy(host string) (bool, error) {
	if o.term.Fleet.Status(host).SeenAt.IsZero() {
		o.term.Fleet.AwaitReport(o.term.Ctx, host, time.Now())
	}
	status := o.term.Fleet.Status(host)
	if status.SeenAt.IsZero() {
		return false, rpc.Errorf(rpc.Unavailable, "it has not reported to this leader")
	}
	return status.EgressProxy, nil
}

// mismatch says why a VM may have other settings than its record.
type mismatch int

const (
	noMismatch mismatch = iota
	// unsent settings may not have reached the host.
	unsent
	// unenforced settings are beyond the host, so sending them again is of no use until that changes.
	unenforced
)

// SetUnsynced says whether the sandbox's VM may have other settings than its record. The next report
// of its host has such a VM updated.
func (o *Owner) SetUnsynced(id string, unsynced bool) {
	if unsynced {
		o.setMismatch(id, unsent)
	} else {
		o.setMismatch(id, noMismatch)
	}
}

func (o *Owner) setMismatch(id string, m mismatch) {
	if m != noMismatch {
		defer o.compareAgain(id)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if m != noMismatch {
		o.unsynced[id] = m
	} else {
		delete(o.unsynced, id)
	}
}

func (o *Owner) mismatchOf(id string) mismatch {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.unsynced[id]
}

func (o *Owner) isUnsynced(id string) bool { return o.mismatchOf(id) != noMismatch }

// needsResync reports whether an update would bring the VM closer to its record.
func (o *Owner) needsResync(view state.View, sb state.Sandbox) bool {
	m := o.mismatchOf(sb.ID)
	return m == unsent || m == unenforced && checkEnforces(o.term.Fleet.Status(sb.Host), view, sb) == nil
}

// checkEnforces says which of the sandbox's settings the host cannot enforce. Its pool may have got them while the
// VM started, or while the host was away.
func checkEnforces(host fleet.Status, view state.View, sb state.Sandbox) error {
	if !host.EgressProxy && launch.EgressOf(view, sb).Forwarding != nil {
		return launch.ErrNoProxy
	}
	return launch.CheckEnforces(host, launch.RateLimitsOf(view, sb))
}

// resync gives a locked sandbox's VM the settings in sb, which is no use of the sandbox.
func (o *Owner) resync(sb state.Sandbox) error {
	left := noMismatch
	if sb.HasVM() {
		// Read before the call, since a host that is upgraded during it may have ignored something.
		host := o.term.Fleet.Status(sb.Host)
		enforced, err := o.send(sb, hostrpc.UpdateRequest{KeepIdle: true})
		if err != nil {
			return err
		}
		o.NoteGrant(sb)
		if host.SeenAt.IsZero() {
			host = o.term.Fleet.Status(sb.Host)
		}
		if err := checkEnforces(host, o.term.View(), sb); err != nil || !enforced {
			o.term.Logger.Warn("a sandbox's host cannot enforce all of its settings", "sandbox", sb.ID, "host", sb.Host, "error", err)
			left = unenforced
		}
	}
	o.setMismatch(sb.ID, left)
	return nil
}

// Close shuts traffic out of a VM that is about to be replaced. Stopping it afterwards would not
// do: the call can be lost, and a gateway that is cut off from the leader goes on naming its epoch.
func (o *Owner) Close(sb state.Sandbox) error {
	_, err := o.send(sb, hostrpc.UpdateRequest{Closed: true})
	if err != nil && !errors.Is(err, rpc.NotFound) {
		return term.HostError("close the sandbox's present VM", sb.Host, err)
	}
	return nil
}

// ReopenIfCurrent undoes Close if the VM is sure not to have been replaced. If it cannot, the
// VM is reopened after its host's next report.
func (o *Owner) ReopenIfCurrent(sb state.Sandbox) {
	current := func() bool {
		recorded, _ := o.term.View().SandboxByID(sb.ID)
		return Wants(recorded, sb.Host, sb.VM())
	}
	if current() && o.term.Log.Barrier() == nil && current() {
		_ = o.resync(sb)
	}
}

// ApplyPoolRules updates the team's VMs whose rules a change to a pool has altered. A VM that cannot be
// reached gets them when its host next reports.
func (o *Owner) ApplyPoolRules(team string, before state.View) {
	// A VM that is starting is not in the view yet. CatchUpRules takes care of it.
	o.mu.Lock()
	o.rulesEpoch = o.term.NewEpoch()
	o.mu.Unlock()
	var affected []state.Sandbox
	view := o.term.View()
	for _, phase := range []state.Phase{state.Warm, state.Running} {
		for sb := range view.TeamSandboxesIn(team, phase) {
			if !reflect.DeepEqual(launch.EgressOf(before, sb), launch.EgressOf(view, sb)) || launch.RateLimitsOf(before, sb) != launch.RateLimitsOf(view, sb) {
				o.SetUnsynced(sb.ID, true)
				affected = append(affected, sb)
			}
		}
	}
	var g errgroup.Group
	g.SetLimit(maxRuleUpdates)
	for _, sb := range affected {
		g.Go(func() error {
			if !o.term.Fleet.Status(sb.Host).Expected() || o.Locked(sb.ID, o.resync) != nil {
				o.SetUnsynced(sb.ID, true)
			}
			return nil
		})
	}
	_ = g.Wait() // no goroutine returns an error
}

// CatchUpRules updates VMs that were given their rules before the last change to a pool's.
// The caller holds their locks.
func (o *Owner) CatchUpRules(started []state.Sandbox) {
	o.mu.Lock()
	changed := o.rulesEpoch
	o.mu.Unlock()
	for _, sb := range started {
		if sb.Epoch < changed {
			if sb, _ = o.term.View().SandboxByID(sb.ID); o.resync(sb) != nil {
				o.SetUnsynced(sb.ID, true)
			}
		}
	}
}
