package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/builds"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// A host has the cluster's store if that has the identity that Raft records, at a location that Raft
// records too. The location matters because a copy has the identity of its original. Any other host
// gets a fault, which keeps all work from it, and nothing that it calls durable is believed.

const (
	// examineInterval is the least time between two examinations of a store that was not accepted.
	examineInterval = 2 * time.Second
	// examineTimeout bounds one examination, which may list all the store's captures.
	examineTimeout = 2 * time.Minute
)

type finding struct {
	location string
	// why is added to the host's fault.
	why string
	// missing counts the cluster's durable captures that the store lacks.
	missing int
	next    time.Time
}

// CheckStore returns the report, with a fault if the host's store is not known to be the cluster's.
// It starts the jobs that examine that store, and that tell the host which store is the cluster's.
func (o *Owner) CheckStore(host string, r hostrpc.Report) hostrpc.Report {
	seen, want := r.Store, o.term.View().StoreRecord().ClusterStore
	if seen.Location == "" {
		return r
	}
	if want.ID != "" && !seen.Told.Equal(want) {
		o.term.Jobs.Start("name the store to "+host, func() error { return o.tell(o.term.Ctx, host) })
	}
	why := storeFault(seen, want)
	if why == "" {
		o.findings.Delete(host)
		return r
	}
	if seen.Problem == "" && (want.ID == "" || seen.ID == want.ID && !slices.Contains(want.Locations, seen.Location)) {
		last, _ := o.finding(host, seen.Location)
		if why += last.why; time.Now().After(last.next) {
			o.term.Jobs.Start("examine the store of "+host, func() error { return o.examine(host, seen) })
		}
	}
	r.Fault, r.Captures = why, slices.Clone(r.Captures)
	for i := range r.Captures {
		r.Captures[i].Durable = false
	}
	return r
}

// storeFault says why a host with that store takes no work.
func storeFault(seen hostrpc.StoreStatus, want hostrpc.ClusterStore) string {
	switch why := seen.Mismatch(want); {
	case why != "":
		return why
	case want.ID == "":
		return fmt.Sprintf("the cluster has not adopted the store %s", seen.Location)
	case seen.Mismatch(seen.Told) != "" || seen.Told.Collector != want.Collector:
		return "the host has not been told yet which store is the cluster's"
	}
	return ""
}

func (o *Owner) finding(host, location string) (finding, bool) {
	value, _ := o.findings.Load(host)
	if f, ok := value.(finding); ok && f.location == location {
		return f, true
	}
	return finding{}, false
}

func (o *Owner) tell(ctx context.Context, host string) error {
	ctx, cancel := context.WithTimeout(ctx, examineTimeout)
	defer cancel()
	_, err := fleet.Repeat(ctx, o.term.Fleet, host, hostrpc.SetClusterStore, o.term.View().StoreRecord().ClusterStore)
	return err
}

// examine records the host's store as the cluster's if it is, and else notes why not.
func (o *Owner) examine(host string, seen hostrpc.StoreStatus) (err error) {
	ctx, cancel := context.WithTimeout(o.term.Ctx, examineTimeout)
	defer cancel()
	began, was := time.Now(), o.term.View().StoreRecord().ClusterStore
	f := finding{location: seen.Location}
	switch {
	case was.ID == "":
		err = o.examineFirst(ctx, host, was, &f)
	case seen.ID == was.ID && !slices.Contains(was.Locations, seen.Location):
		err = o.examineLocation(ctx, host, was, &f)
	}
	if f.why != "" {
		f.next = time.Now().Add(max(examineInterval, idleFactor*time.Since(began)))
		o.findings.Store(host, f)
	}
	if errors.Is(err, state.ErrStoreChanged) {
		return nil // the next report is judged by the new record
	}
	return err
}

// examineFirst is for a cluster that has adopted no store. Its store is the one that has all its
// durable captures. If none has, it is the one that has the most, provided that is over half.
func (o *Owner) examineFirst(ctx context.Context, host string, was hostrpc.ClusterStore, f *finding) error {
	missing, total, err := o.findMissing(ctx, host)
	if err != nil {
		return err
	}
	if f.missing = len(missing); f.missing > 0 && (2*f.missing >= total || o.anotherMayHaveMore(host, f.missing)) {
		f.why = fmt.Sprintf(": it lacks %d of the cluster's %d stored captures", f.missing, total)
		return nil
	}
	return o.adopt(ctx, host, f.location, was, nil)
}

func (o *Owner) anotherMayHaveMore(host string, missing int) bool {
	for h := range o.term.View().Hosts().All() {
		other := o.term.Fleet.Status(h.ID)
		if h.ID == host || other.Silence >= o.term.HostTimes.LostAfter || other.Up() && other.Store.Location == "" {
			continue
		}
		if f, ok := o.finding(h.ID, other.Store.Location); !ok || f.missing < missing {
			return true
		}
	}
	return false
}

// examineLocation is for a store that has the cluster's identity at a new location. It is either
// another way to the cluster's store, or a copy, or the store has moved.
func (o *Owner) examineLocation(ctx context.Context, host string, was hostrpc.ClusterStore, f *finding) error {
	view := o.term.View()
	var absent string
	for h := range view.Hosts().All() {
		switch other := o.term.Fleet.Status(h.ID); {
		case other.Up() && o.has(other):
			same, err := o.shareStore(ctx, h.ID, host)
			if err != nil {
				return err
			}
			if !same {
				f.why = fmt.Sprintf(": it is a copy, since it does not show what host %s writes", h.ID)
				return nil
			}
			return o.record(ctx, host, state.SetStore{Was: was, ID: was.ID, Locations: append(slices.Clone(was.Locations), f.location)})
		case other.Up() && other.Store.Location != "" && !slices.Contains(was.Locations, other.Store.Location):
			// This host has left the known locations too.
		case other.Expected(), other.Silence < o.term.HostTimes.LostAfter && !view.Unconfirmed():
			absent = h.ID
		}
	}
	if absent != "" {
		f.why = fmt.Sprintf(": it may be a copy, and host %s cannot compare it now. If the store has moved, run `warren cluster store adopt %s`", absent, host)
		return nil
	}
	missing, total, err := o.findMissing(ctx, host)
	if err != nil {
		return err
	}
	if len(missing) > 0 {
		f.why = fmt.Sprintf(": it lacks %d of the cluster's %d stored captures", len(missing), total)
		return nil
	}
	return o.record(ctx, host, state.SetStore{Was: was, ID: was.ID, Locations: []string{f.location}})
}

// has reports whether the host's last report showed the cluster's store.
func (o *Owner) has(h fleet.Status) bool {
	want := o.term.View().StoreRecord().ClusterStore
	return want.ID != "" && h.Store.Mismatch(want) == ""
}

// shareStore reports whether what one host writes to its store shows in the other's.
func (o *Owner) shareStore(ctx context.Context, writer, reader string) (bool, error) {
	name := ids.NewToken()
	if _, err := fleet.Repeat(ctx, o.term.Fleet, writer, hostrpc.PutProbe, name); err != nil {
		return false, term.HostError("write a probe to the store", writer, err)
	}
	if found, err := fleet.Call(ctx, o.term.Fleet, reader, hostrpc.TakeProbe, name); found || err != nil {
		return found, err
	}
	found, err := fleet.Call(ctx, o.term.Fleet, writer, hostrpc.TakeProbe, name)
	if err == nil && !found {
		err = rpc.Errorf(rpc.Busy, "a collection deleted the probe of the store")
	}
	return false, err
}

// findMissing names the durable captures that the host's store lacks, and counts them all.
func (o *Owner) findMissing(ctx context.Context, host string) (missing []string, total int, _ error) {
	captures := durableCaptures(o.term.View())
	list, err := fleet.Repeat(ctx, o.term.Fleet, host, hostrpc.FindMissing, hostrpc.CaptureList{Captures: captures})
	if err != nil {
		return nil, 0, term.HostError("list the store", host, err)
	}
	view := o.term.View()
	return slices.DeleteFunc(list.Captures, func(id string) bool {
		_, recorded := view.Capture(id)
		return !recorded
	}), len(captures), nil
}

// adopt makes the host's store the cluster's. wrap, unless it is nil, turns the command into another.
func (o *Owner) adopt(ctx context.Context, host, location string, was hostrpc.ClusterStore, wrap func(state.SetStore) state.Command) error {
	o.adopting.Lock()
	defer o.adopting.Unlock()
	if !o.term.View().StoreRecord().Equal(was) {
		return state.ErrStoreChanged
	}
	id, err := fleet.Repeat(ctx, o.term.Fleet, host, hostrpc.IdentifyStore, rpc.Empty{})
	if err != nil {
		return term.HostError("give the store an identity", host, err)
	}
	c := state.SetStore{Was: was, ID: id, Locations: []string{location}}
	if wrap != nil {
		return o.record(ctx, host, wrap(c))
	}
	return o.record(ctx, host, c)
}

// record commits a change of the store's record, and tells the host that it was made for.
func (o *Owner) record(ctx context.Context, host string, c state.Command) error {
	if err := o.term.Log.Apply(c); err != nil {
		return err
	}
	r := o.term.View().StoreRecord()
	o.term.Logger.Info("recorded the cluster's store", "identity", r.ID, "locations", r.Locations)
	_ = o.tell(ctx, host) // if this fails, it is told after its next report
	return nil
}

// Adopt makes a host's store the cluster's in place of the present one, which no host may be using.
// That store must have all durable captures, unless the cluster has stored only its base template.
// A cluster that has adopted none yet takes one that has any of them.
func (o *Owner) Adopt(ctx context.Context, hostRef string) error {
	view := o.term.View()
	h, err := view.Hosts().Find(hostRef)
	if err != nil {
		return err
	}
	status, was := o.term.Fleet.Status(h.ID), view.StoreRecord().ClusterStore
	seen := status.Store
	if !status.Up() || seen.Location == "" {
		return rpc.Errorf(rpc.Conflict, "host %s does not report a store", h.ID)
	} else if o.has(status) {
		return nil
	}
	for other := range view.Hosts().All() {
		if status := o.term.Fleet.Status(other.ID); status.Up() && o.has(status) {
			return rpc.Errorf(rpc.Conflict, "host %s uses the cluster's present store, %s; stop it or change its --store first", status.ID, status.Store.Location)
		}
	}
	missing, total, err := o.findMissing(ctx, h.ID)
	if err != nil {
		return err
	}
	onlyBase := view.CheckOnlyBaseIsStored()
	switch {
	case len(missing) == 0 && (total > 0 || seen.ID == was.ID), was.ID == "" && len(missing) < total:
		return o.adopt(ctx, h.ID, seen.Location, was, nil)
	case onlyBase == nil:
		return o.adopt(ctx, h.ID, seen.Location, was, func(c state.SetStore) state.Command {
			return state.StartOverInStore{SetStore: c, Collector: seen.Collector, Base: builds.NewBaseBuild()}
		})
	case len(missing) == 0:
		return rpc.Errorf(rpc.Conflict, "the store %s is not a copy of the cluster's, and %v", seen.Location, onlyBase)
	}
	return rpc.Errorf(rpc.Conflict, "the store %s lacks %d of the cluster's %d stored captures, such as that of %s. Copy the cluster's store there. To start over in an empty store, first delete all that is stored: %v",
		seen.Location, len(missing), total, cmp.Or(append(view.CaptureUsers(missing[0]), missing[0])...), onlyBase)
}
