// Package collection is the leader's part of garbage collection. It tells one host, the sweeper, which captures are roots
// and what the hosts hold. Package ledger is the sweeper's part. A pass has four steps:
//
//  1. BeginCollection on every host that answers.
//  2. Read from Raft, linearizably, which captures have become roots or been released.
//  3. Pins on those hosts.
//  4. UpdateLedger and Sweep on the sweeper.
//
// At the instant of step 2, whatever is in use is either a root or held by a host, and step 3 covers that instant. What a
// silent host holds is unknown, so an object is deleted only once every host has answered some pass since it was last
// in use. docs/internals/storage.md has the whole argument.
package collection

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

const (
	// auditInterval is the time between audits that nobody has asked for, and auditRetry that after one has failed.
	auditInterval = 24 * time.Hour
	auditRetry    = time.Hour
	// hostTimeout is how long a host may take to answer before it counts as silent.
	hostTimeout = 30 * time.Second
	// sweeperTimeout bounds a call in which the sweeper may read or list the whole store, and keeps answering pings.
	sweeperTimeout = 6 * time.Hour
	parallelHosts  = 64
	// updateNames is about how many captures and layers one update names.
	updateNames = 50_000
)

// ErrRootsUnknown is how Cluster.Read says that it cannot tell all that has changed.
var ErrRootsUnknown = errors.New("the changes to the roots are not known")

// Cluster is what collection needs of the control plane.
type Cluster interface {
	// Client reaches a host.
	Client(host string) rpc.Client
	// Reachable names the hosts that are worth calling.
	Reachable() []string
	// Roots yields the captures that are durable or in a backup, as of one instant. Some may come twice.
	Roots() iter.Seq[string]
	// Read is linearizable. It gives the changes since the last Read or Roots. begun holds the hosts that will be
	// asked for their pins.
	Read(begun map[string]bool) (Reading, error)
	// Now is the leader's time.
	Now() time.Time
}

// Reading is the state of the cluster at one instant.
type Reading struct {
	// Roots and Released are as in hostrpc.LedgerUpdate.
	Roots, Released []string
	// Idle and Absent are all the hosts that have not begun. An idle one has nothing that Raft could ever want, but for
	// what it has to hand in.
	Idle, Absent []string
	// Lost is as in hostrpc.SweepRequest.
	Lost map[string]time.Time
}

// Options are those of one pass.
type Options struct {
	// Sweeper is the host that keeps the ledger. A change makes the new one read the ledger, and get all roots.
	Sweeper string
	Grace   time.Duration
	// Audit asks for an audit, even if none is due.
	Audit bool
}

// Result is the outcome of a pass.
type Result struct {
	hostrpc.SweepResult
	// Silent says why each host that may hold something did not answer.
	Silent map[string]error
	// Asking is how long it took to ask the hosts and Raft, which is the leader's own share of the work.
	Asking time.Duration
	// AuditErr is the error of an audit that failed. The pass has gone on without it.
	AuditErr error
}

// Collector makes passes, one at a time. It is for one term of a leader.
type Collector struct {
	Cluster Cluster

	// sweeper is empty while there is no session. step is that of the last call.
	sweeper   string
	step      hostrpc.LedgerStep
	nextAudit time.Time
	// answered has, for each host, the step of the last sweep for which it gave its pins or was idle.
	// pinned counts only the first of these.
	answered, pinned map[string]uint64
}

// Pass makes one pass. After ErrFrozen, the next should have another sweeper.
func (c *Collector) Pass(ctx context.Context, o Options) (Result, error) {
	resumed := c.sweeper == o.Sweeper
	result, err := c.pass(ctx, o)
	if resumed && c.sweeper == "" && ctx.Err() == nil && !errors.Is(err, ErrFrozen) { // as after a restart of the sweeper
		return c.pass(ctx, o)
	}
	return result, err
}

func (c *Collector) pass(ctx context.Context, o Options) (result Result, err error) {
	if c.sweeper != o.Sweeper {
		if err := c.open(ctx, o.Sweeper); err != nil {
			return result, err
		}
	}
	if now := c.Cluster.Now(); o.Audit || !now.Before(c.nextAudit) {
		_, err := call(ctx, c, hostrpc.Audit, hostrpc.AuditRequest{LedgerStep: c.next(), Now: now})
		if c.sweeper == "" {
			return result, err
		}
		if result.AuditErr, c.nextAudit = err, now.Add(auditInterval); err != nil {
			c.nextAudit = c.Cluster.Now().Add(auditRetry)
		}
	}

	pass, began := hostrpc.Collection{ID: rand.Text()}, time.Now()
	result.Silent = map[string]error{}
	begun := map[string]bool{}
	for host := range ask(ctx, c, c.Cluster.Reachable(), hostrpc.BeginCollection, pass, result.Silent) {
		begun[host] = true
	}
	crashpoint.Reach("collect-begun")

	reading, err := c.Cluster.Read(begun)
	if errors.Is(err, ErrRootsUnknown) {
		c.sweeper = ""
	}
	if err != nil {
		return result, err
	}
	req := hostrpc.SweepRequest{Grace: o.Grace, Now: c.Cluster.Now(), Lost: reading.Lost}
	crashpoint.Reach("collect-marked")

	pins := ask(ctx, c, slices.Collect(maps.Keys(begun)), hostrpc.Pins, pass, result.Silent)
	result.Asking = time.Since(began)
	crashpoint.Reach("collect-pinned")

	if err := c.sendChanges(ctx, reading, pins); err != nil {
		return result, err
	}
	req.LedgerStep, req.Pins = c.next(), union(pins)
	answered := c.whoHasAnswered(reading, pins, result.Silent)
	req.Answered = slices.Min(append(slices.Collect(maps.Values(answered)), req.Number))
	// The answers count only if a sweep has seen the pins.
	if result.SweepResult, err = call(ctx, c, hostrpc.Sweep, req); err == nil {
		c.answered = answered
		for host := range pins {
			c.pinned[host] = req.Number
		}
	}
	return result, err
}

// open begins a session, and gives the sweeper all roots.
func (c *Collector) open(ctx context.Context, sweeper string) error {
	c.sweeper, c.step, c.answered, c.pinned = sweeper, hostrpc.LedgerStep{Session: rand.Text()}, nil, map[string]uint64{}
	reply, err := call(ctx, c, hostrpc.OpenLedger, c.step.Session)
	if err != nil {
		c.sweeper = ""
		return err
	}
	c.nextAudit = reply.AuditedAt.Add(auditInterval)
	var page []string
	for id := range c.Cluster.Roots() {
		if page = append(page, id); len(page) == updateNames {
			if err := c.update(ctx, hostrpc.LedgerUpdate{Roots: page}); err != nil {
				return err
			}
			page = page[:0]
		}
	}
	return c.update(ctx, hostrpc.LedgerUpdate{Roots: page})
}

// sendChanges sends what hosts have written first, which saves the sweeper from reading those manifests.
func (c *Collector) sendChanges(ctx context.Context, r Reading, pins map[string]hostrpc.PinList) error {
	var updates []hostrpc.LedgerUpdate
	names := updateNames
	for host, list := range pins {
		w := list.Written
		if len(w.Captures)+len(w.Layers) == 0 {
			continue
		}
		if names >= updateNames {
			updates, names = append(updates, hostrpc.LedgerUpdate{}), 0
		}
		last := &updates[len(updates)-1]
		last.Written, names = append(last.Written, hostrpc.HostWritten{Host: host, After: c.pinned[host], Written: w}), names+len(w.Layers)
		for _, m := range w.Captures {
			names += 1 + len(m.Layers)/16
		}
	}
	for page := range slices.Chunk(r.Roots, updateNames) {
		updates = append(updates, hostrpc.LedgerUpdate{Roots: page})
	}
	for page := range slices.Chunk(r.Released, updateNames) {
		updates = append(updates, hostrpc.LedgerUpdate{Released: page})
	}
	for _, u := range updates {
		if err := c.update(ctx, u); err != nil {
			return err
		}
	}
	return nil
}

// update ends the session if it fails, since the sweeper may then lack a root.
func (c *Collector) update(ctx context.Context, u hostrpc.LedgerUpdate) error {
	u.LedgerStep = c.next()
	_, err := call(ctx, c, hostrpc.UpdateLedger, u)
	if err != nil {
		c.sweeper = ""
	}
	return err
}

// whoHasAnswered returns what answered will be after the sweep of the present step. It leaves in silent exactly the hosts
// that this sweep must wait for.
func (c *Collector) whoHasAnswered(r Reading, pins map[string]hostrpc.PinList, silent map[string]error) map[string]uint64 {
	answered := map[string]uint64{}
	for _, host := range slices.Concat(r.Idle, slices.Collect(maps.Keys(pins))) {
		answered[host] = c.step.Number
		delete(silent, host)
	}
	for _, host := range r.Absent {
		if silent[host] == nil {
			silent[host] = errors.New("it does not report")
		}
	}
	for host := range silent {
		answered[host] = c.answered[host]
	}
	return answered
}

func union(pins map[string]hostrpc.PinList) hostrpc.PinList {
	captures, layers := map[string]bool{}, map[string]bool{}
	for _, list := range pins {
		for _, id := range list.Captures {
			captures[id] = true
		}
		for _, id := range list.Layers {
			layers[id] = true
		}
	}
	return hostrpc.PinList{Captures: slices.Collect(maps.Keys(captures)), Layers: slices.Collect(maps.Keys(layers))}
}

func (c *Collector) next() hostrpc.LedgerStep {
	c.step.Number++
	return c.step
}

// call calls the sweeper, and ends the session if the sweeper no longer has it or is frozen.
func call[Req, Resp any](ctx context.Context, c *Collector, m rpc.Method[Req, Resp], req Req) (Resp, error) {
	ctx, cancel := context.WithTimeout(ctx, sweeperTimeout)
	defer cancel()
	sweeper := c.Cluster.Client(c.sweeper)
	resp, err := UnlessFrozen(ctx, sweeper, func(ctx context.Context) (Resp, error) { return m.Call(ctx, sweeper, req) })
	if errors.Is(err, rpc.NotFound) || errors.Is(err, ErrFrozen) {
		c.sweeper = ""
	}
	return resp, err
}

// ask calls the hosts side by side. It returns the replies, and adds the errors to silent.
func ask[Req, Resp any](ctx context.Context, c *Collector, hosts []string, m rpc.Method[Req, Resp], req Req, silent map[string]error) map[string]Resp {
	var mu sync.Mutex
	replies := map[string]Resp{}
	var g errgroup.Group
	g.SetLimit(parallelHosts)
	for _, host := range hosts {
		g.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, hostTimeout)
			defer cancel()
			reply, err := m.Call(ctx, c.Cluster.Client(host), req)
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				silent[host] = fmt.Errorf("%s: %w", m, err)
			} else {
				replies[host] = reply
			}
			return nil
		})
	}
	_ = g.Wait() // none fails
	return replies
}
