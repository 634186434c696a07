// Package records takes from the hosts what they have seen their VMs do, and commits it, so that every node's
// archive gets it.
package records

import (
	"context"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/internal/archive"
	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	// interval is how often each host is asked when no request waits for it.
	interval = 5 * time.Second
	// timeout bounds the calls to one host. A host gives its guests up to 2 s to answer.
	timeout = 5 * time.Second
	// parallelCalls bounds the hosts that one request asks at once.
	parallelCalls = 64
	// flushed bounds the VMs of the whole cluster whose latest CPU time a query of usage asks for.
	flushed = 5000
	// maxToldLag bounds how far an idle host's state.Host.ToldUntil is behind. A later leader knows only that one.
	maxToldLag = time.Hour
	// minSkew is the least difference between a host's clock and the leader's that is corrected.
	minSkew = 100 * time.Millisecond
)

// Owner is safe for concurrent use.
type Owner struct {
	term    *term.Term
	archive *archive.Archive
	// toldUntil holds each host's state.Host.ToldUntil as of its last reply, which is not always committed.
	toldUntil *sync.Map
}

// New returns an owner that needs Bind.
func New(a *archive.Archive) Owner { return Owner{archive: a, toldUntil: new(sync.Map)} }

// Bind sets the term that this copy of the owner works in.
func (o *Owner) Bind(t *term.Term) { o.term = t }

// Duties returns what runs for as long as the term.
func (o *Owner) Duties() []func() { return []func(){o.takeRegularly} }

// takeRegularly asks the hosts in turn, evenly spread over the interval.
func (o *Owner) takeRegularly() {
	var wg sync.WaitGroup
	defer wg.Wait()
	for o.term.Ctx.Err() == nil {
		hosts := o.hosts()
		for _, host := range hosts {
			if !await.Sleep(o.term.Ctx, interval/time.Duration(len(hosts))) {
				return
			}
			wg.Go(func() { _, _ = o.take(o.term.Ctx, host, hostrpc.ActivityRequest{}) }) // the host keeps what is not taken
		}
		if len(hosts) == 0 {
			await.Sleep(o.term.Ctx, interval)
		}
	}
}

func (o *Owner) hosts() (all []string) {
	for h := range o.term.View().Hosts().All() {
		all = append(all, h.ID)
	}
	return all
}

// Gathered says how far a request has brought the archive up to date.
type Gathered struct {
	// Silent holds the hosts that could not be asked, and may have something to tell.
	Silent map[string]bool
	// UntoldCPU is the CPU time that the others have yet to tell of.
	UntoldCPU time.Duration
}

// Gather brings the archive up to date with those sandboxes' present or last runs.
func (o *Owner) Gather(ctx context.Context, sandboxes ...archive.Subject) Gathered {
	fresh := map[string][]hostrpc.VM{}
	for _, s := range sandboxes {
		// The duty has long since taken the rest, or will when its host returns.
		if s.Phase != state.Ended || time.Since(s.End.At) < time.Minute {
			fresh[s.Host] = append(fresh[s.Host], s.VM())
		}
	}
	return o.gather(ctx, slices.Collect(maps.Keys(fresh)), func(host string) hostrpc.ActivityRequest {
		return hostrpc.ActivityRequest{Fresh: fresh[host]}
	})
}

// GatherAll takes what every host has waiting. With cpu it also asks for the latest CPU time of their VMs.
func (o *Owner) GatherAll(ctx context.Context, cpu bool) Gathered {
	hosts := o.hosts()
	return o.gather(ctx, hosts, func(string) (req hostrpc.ActivityRequest) {
		if cpu {
			req.Flush = max(1, flushed/len(hosts))
		}
		return req
	})
}

func (o *Owner) gather(ctx context.Context, hosts []string, request func(host string) hostrpc.ActivityRequest) Gathered {
	ctx, cancel := context.WithTimeout(ctx, 2*timeout)
	defer cancel()
	result := Gathered{Silent: map[string]bool{}}
	var mu sync.Mutex
	var g errgroup.Group
	g.SetLimit(parallelCalls)
	for _, host := range hosts {
		g.Go(func() error {
			untold, err := o.take(ctx, host, request(host))
			h, _ := o.term.View().Hosts().Get(host)
			mu.Lock()
			defer mu.Unlock()
			if result.UntoldCPU += untold; err != nil && !h.ToldAll {
				result.Silent[host] = true
			}
			return nil
		})
	}
	_ = g.Wait() // no goroutine returns an error
	return result
}

// TakeLast comes before the removal of a host. It commits all that the host has yet to tell of or, if the host
// does not answer, the period of which usage will lack its CPU time.
func (o *Owner) TakeLast(ctx context.Context, host string) error {
	_, err := o.take(ctx, host, hostrpc.ActivityRequest{Flush: math.MaxInt32})
	h, _ := o.term.View().Hosts().Get(host)
	if err == nil || h.ToldAll || ctx.Err() != nil {
		return ctx.Err()
	}
	from := max(h.JoinedAt.UnixMilli(), h.ToldUntil.UnixMilli())
	if told, ok := o.toldUntil.Load(host); ok {
		from = max(from, told.(time.Time).UnixMilli())
	}
	// Its sandboxes were given up when it had been silent for LostAfter.
	to := time.Now().Add(min(0, o.term.HostTimes.LostAfter-o.term.Fleet.Status(host).Silence)).UnixMilli()
	return o.term.Log.Apply(state.RecordActivity{Host: host, Untold: hostrpc.Period{From: from, To: max(from+1, to)}})
}

// take commits what the host has. Calls may overlap, since the command passes over what Raft already has.
func (o *Owner) take(ctx context.Context, host string, req hostrpc.ActivityRequest) (untold time.Duration, _ error) {
	if !o.term.Fleet.Status(host).Expected() {
		return 0, fleet.ErrHostDown
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for {
		h, _ := o.term.View().Hosts().Get(host)
		req.Recorded = h.ActivitySeq
		asked := time.Now()
		reply, err := fleet.Repeat(ctx, o.term.Fleet, host, hostrpc.TakeActivity, req)
		var toldUntil time.Time
		if !reply.More {
			toldUntil = asked.Add(-hostrpc.CPUInterval).UTC()
		}
		if err == nil && worthCommitting(h, reply, toldUntil) {
			c := o.command(host, reply, skewOf(asked, reply.Now, time.Now()))
			c.ToldUntil, c.Idle = toldUntil, reply.Idle
			err = o.term.Log.Apply(c)
		}
		if err == nil && !reply.More {
			o.toldUntil.Store(host, toldUntil)
		}
		if untold += time.Duration(reply.UntoldCPUMillis) * time.Millisecond; err != nil || !reply.More {
			return untold, err
		}
		req = hostrpc.ActivityRequest{}
	}
}

// worthCommitting reports whether a reply has items, or leaves the host's record out of date.
func worthCommitting(h state.Host, reply hostrpc.ActivityReply, toldUntil time.Time) bool {
	return len(reply.Items) > 0 || h.ToldAll != (reply.Idle && h.Standing != state.InService) || toldUntil.Sub(h.ToldUntil) > maxToldLag
}

// skewOf returns what must be added to a host's clock, which showed told between two times on the leader's.
func skewOf(asked, told, answered time.Time) time.Duration {
	if asked.Sub(told) > minSkew || told.Sub(answered) > minSkew {
		return answered.Sub(told)
	}
	return 0
}

func (o *Owner) command(host string, reply hostrpc.ActivityReply, skew time.Duration) state.RecordActivity {
	c := state.RecordActivity{Host: host, Items: make([]state.Activity, len(reply.Items))}
	records := sync.OnceValue(o.archive.Read)
	for i, item := range reply.Items {
		// Usage cuts the spans at the sandbox's creation and at a window's edges, which go by the leader's clock.
		for j := range item.CPU {
			item.CPU[j].From += skew.Milliseconds()
			item.CPU[j].To += skew.Milliseconds()
		}
		if item.Untold != (hostrpc.Period{}) {
			item.Untold.From += skew.Milliseconds()
			item.Untold.To += skew.Milliseconds()
		}
		if c.Items[i].Activity = item; item.Totals.OOMKills > 0 {
			if s, ok := records().FindSandbox(item.Sandbox); ok {
				c.Items[i].Team, c.Items[i].CreatedAt = s.Team, s.CreatedAt
				if slices.ContainsFunc(item.Events, func(e hostrpc.Event) bool { return e.Kills > 0 }) {
					o.term.Activity.Failed(s.Team, string(archive.OutOfMemory))
				}
			}
		}
	}
	return c
}
