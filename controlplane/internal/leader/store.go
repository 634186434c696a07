package leader

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// examineRest is the least time between two examinations of a store that was not accepted.
	examineRest = 2 * time.Second
	// examineTimeout bounds one examination, which may list all the store's captures.
	examineTimeout = 2 * time.Minute
)

// Stores decides which hosts have the cluster's store. The others get a fault, which keeps all work
// from them, and nothing that they call durable is believed.
//
// A host has the cluster's store if that has the identity that Raft records, at a location that
// Raft records too. The location matters because a copy has the identity of its original.
type Stores struct {
	ctx       context.Context
	state     *state.Store
	log       Log
	fleet     *fleet.Fleet
	jobs      *jobs
	logger    *slog.Logger
	lostAfter time.Duration

	// adopting is held while a store is given its identity and recorded.
	adopting sync.Mutex
	// findings holds a finding for each host whose store was examined and not accepted.
	findings sync.Map
}

type finding struct {
	location string
	// why is added to the host's fault.
	why string
	// missing counts the cluster's durable captures that the store lacks.
	missing int
	next    time.Time
}

func newStores(l *Leader) *Stores {
	return &Stores{ctx: l.ctx, state: l.store, log: l.log, fleet: l.fleet, jobs: l.jobs, logger: l.logger, lostAfter: l.hostTimes.LostAfter}
}

// Stores returns the owner of what concerns the store's identity.
func (l *Leader) Stores() *Stores { return l.stores }

// vet returns the report as the rest of the leader should see it, and starts what its store needs.
func (s *Stores) vet(host string, r hostrpc.Report) hostrpc.Report {
	seen, want := r.Store, s.state.View().StoreRecord().ClusterStore
	if seen.Location == "" {
		return r
	}
	if want.ID != "" && !seen.Told.Equal(want) {
		s.jobs.start("name the store to "+host, func() error { return s.tell(s.ctx, host) })
	}
	why := storeFault(seen, want)
	if why == "" {
		s.findings.Delete(host)
		return r
	}
	if seen.Problem == "" && (want.ID == "" || seen.ID == want.ID && !slices.Contains(want.Locations, seen.Location)) {
		last, _ := s.finding(host, seen.Location)
		if why += last.why; time.Now().After(last.next) {
			s.jobs.start("examine the store of "+host, func() error { return s.examine(host, seen) })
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

func (s *Stores) finding(host, location string) (finding, bool) {
	value, _ := s.findings.Load(host)
	if f, ok := value.(finding); ok && f.location == location {
		return f, true
	}
	return finding{}, false
}

func (s *Stores) tell(ctx context.Context, host string) error {
	ctx, cancel := context.WithTimeout(ctx, examineTimeout)
	defer cancel()
	_, err := fleet.Repeat(ctx, s.fleet, host, hostrpc.SetClusterStore, s.state.View().StoreRecord().ClusterStore)
	return err
}

// examine records the host's store as the cluster's if it is, and else notes why not.
func (s *Stores) examine(host string, seen hostrpc.StoreStatus) (err error) {
	ctx, cancel := context.WithTimeout(s.ctx, examineTimeout)
	defer cancel()
	began, was := time.Now(), s.state.View().StoreRecord().ClusterStore
	f := finding{location: seen.Location}
	switch {
	case was.ID == "":
		err = s.examineFirst(ctx, host, was, &f)
	case seen.ID == was.ID && !slices.Contains(was.Locations, seen.Location):
		err = s.examineLocation(ctx, host, was, &f)
	}
	if f.why != "" {
		f.next = time.Now().Add(max(examineRest, collectRest*time.Since(began)))
		s.findings.Store(host, f)
	}
	if errors.Is(err, state.ErrStoreChanged) {
		return nil // the next report is judged by the new record
	}
	return err
}

// examineFirst is for a cluster that has adopted no store. Its store is the one that has all its
// durable captures. If none has, it is the one that has the most, provided that is over half.
func (s *Stores) examineFirst(ctx context.Context, host string, was hostrpc.ClusterStore, f *finding) error {
	missing, total, err := s.findMissing(ctx, host)
	if err != nil {
		return err
	}
	if f.missing = len(missing); f.missing > 0 && (2*f.missing >= total || s.anotherMayHaveMore(host, f.missing)) {
		f.why = fmt.Sprintf(": it lacks %d of the cluster's %d stored captures", f.missing, total)
		return nil
	}
	return s.adopt(ctx, host, f.location, was, nil)
}

func (s *Stores) anotherMayHaveMore(host string, missing int) bool {
	for h := range s.state.View().Hosts() {
		other := s.fleet.Status(h.ID)
		if h.ID == host || other.Silence >= s.lostAfter || other.Up() && other.Store.Location == "" {
			continue
		}
		if f, ok := s.finding(h.ID, other.Store.Location); !ok || f.missing < missing {
			return true
		}
	}
	return false
}

// examineLocation is for a store that has the cluster's identity at a new location. It is either
// another way to the cluster's store, or a copy, or the store has moved.
func (s *Stores) examineLocation(ctx context.Context, host string, was hostrpc.ClusterStore, f *finding) error {
	view := s.state.View()
	var absent string
	for h := range view.Hosts() {
		switch other := s.fleet.Status(h.ID); {
		case other.Up() && s.has(other):
			same, err := s.shareStore(ctx, h.ID, host)
			if err != nil {
				return err
			}
			if !same {
				f.why = fmt.Sprintf(": it is a copy, since it does not show what host %s writes", h.ID)
				return nil
			}
			return s.record(ctx, host, state.SetStore{Was: was, ID: was.ID, Locations: append(slices.Clone(was.Locations), f.location)})
		case other.Up() && other.Store.Location != "" && !slices.Contains(was.Locations, other.Store.Location):
			// This host has left the known locations too.
		case other.Expected(), other.Silence < s.lostAfter && !view.Unconfirmed():
			absent = h.ID
		}
	}
	if absent != "" {
		f.why = fmt.Sprintf(": it may be a copy, and host %s cannot compare it now. If the store has moved, run `warren cluster store adopt %s`", absent, host)
		return nil
	}
	missing, total, err := s.findMissing(ctx, host)
	if err != nil {
		return err
	}
	if len(missing) > 0 {
		f.why = fmt.Sprintf(": it lacks %d of the cluster's %d stored captures", len(missing), total)
		return nil
	}
	return s.record(ctx, host, state.SetStore{Was: was, ID: was.ID, Locations: []string{f.location}})
}

// has reports whether the host's last report showed the cluster's store.
func (s *Stores) has(h fleet.Status) bool {
	want := s.state.View().StoreRecord().ClusterStore
	return want.ID != "" && h.Store.Mismatch(want) == ""
}

// shareStore reports whether what one host writes to its store shows in the other's.
func (s *Stores) shareStore(ctx context.Context, writer, reader string) (bool, error) {
	name := ids.NewToken()
	if _, err := fleet.Repeat(ctx, s.fleet, writer, hostrpc.PutProbe, name); err != nil {
		return false, hostError("write a probe to the store", writer, err)
	}
	if found, err := fleet.Call(ctx, s.fleet, reader, hostrpc.TakeProbe, name); found || err != nil {
		return found, err
	}
	found, err := fleet.Call(ctx, s.fleet, writer, hostrpc.TakeProbe, name)
	if err == nil && !found {
		err = rpc.Errorf(rpc.Busy, "a collection deleted the probe of the store")
	}
	return false, err
}

// findMissing names the durable captures that the host's store lacks, and counts them all.
func (s *Stores) findMissing(ctx context.Context, host string) (missing []string, total int, _ error) {
	captures := durableCaptures(s.state.View())
	list, err := fleet.Repeat(ctx, s.fleet, host, hostrpc.FindMissing, hostrpc.CaptureList{Captures: captures})
	if err != nil {
		return nil, 0, hostError("list the store", host, err)
	}
	view := s.state.View()
	return slices.DeleteFunc(list.Captures, func(id string) bool {
		_, recorded := view.Capture(id)
		return !recorded
	}), len(captures), nil
}

// adopt makes the host's store the cluster's. wrap, unless it is nil, turns the command into another.
func (s *Stores) adopt(ctx context.Context, host, location string, was hostrpc.ClusterStore, wrap func(state.SetStore) state.Command) error {
	s.adopting.Lock()
	defer s.adopting.Unlock()
	if !s.state.View().StoreRecord().Equal(was) {
		return state.ErrStoreChanged
	}
	id, err := fleet.Repeat(ctx, s.fleet, host, hostrpc.IdentifyStore, rpc.Empty{})
	if err != nil {
		return hostError("give the store an identity", host, err)
	}
	c := state.SetStore{Was: was, ID: id, Locations: []string{location}}
	if wrap != nil {
		return s.record(ctx, host, wrap(c))
	}
	return s.record(ctx, host, c)
}

// record commits a change of the store's record, and tells the host that it was made for.
func (s *Stores) record(ctx context.Context, host string, c state.Command) error {
	if err := s.log.Apply(c); err != nil {
		return err
	}
	r := s.state.View().StoreRecord()
	s.logger.Info("recorded the cluster's store", "identity", r.ID, "locations", r.Locations)
	_ = s.tell(ctx, host) // or else its next report has it told
	return nil
}

// Adopt makes a host's store the cluster's in place of the present one, which no host may be using.
// That store must have all durable captures, unless the cluster has stored only its base template.
// A cluster that has adopted none yet takes one that has any of them.
func (s *Stores) Adopt(ctx context.Context, hostRef string) error {
	view := s.state.View()
	h, err := view.FindHost(hostRef)
	if err != nil {
		return err
	}
	status, was := s.fleet.Status(h.ID), view.StoreRecord().ClusterStore
	seen := status.Store
	if !status.Up() || seen.Location == "" {
		return rpc.Errorf(rpc.Conflict, "host %s does not report a store", h.ID)
	} else if s.has(status) {
		return nil
	}
	for other := range view.Hosts() {
		if o := s.fleet.Status(other.ID); o.Up() && s.has(o) {
			return rpc.Errorf(rpc.Conflict, "host %s uses the cluster's present store, %s; stop it or change its --store first", o.ID, o.Store.Location)
		}
	}
	missing, total, err := s.findMissing(ctx, h.ID)
	if err != nil {
		return err
	}
	onlyBase := view.CheckOnlyBaseIsStored()
	switch {
	case len(missing) == 0 && (total > 0 || seen.ID == was.ID), was.ID == "" && len(missing) < total:
		return s.adopt(ctx, h.ID, seen.Location, was, nil)
	case onlyBase == nil:
		return s.adopt(ctx, h.ID, seen.Location, was, func(c state.SetStore) state.Command {
			return state.StartOverInStore{SetStore: c, Collector: seen.Collector, Base: newBaseBuild()}
		})
	case len(missing) == 0:
		return rpc.Errorf(rpc.Conflict, "the store %s is not a copy of the cluster's, and %v", seen.Location, onlyBase)
	}
	return rpc.Errorf(rpc.Conflict, "the store %s lacks %d of the cluster's %d stored captures, such as that of %s. Copy the cluster's store there. To start over in an empty store, first delete all that is stored: %v",
		seen.Location, len(missing), total, cmp.Or(append(view.CaptureUsers(missing[0]), missing[0])...), onlyBase)
}
