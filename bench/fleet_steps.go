package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

// timedCalls are the steps of timeCalls that are compared.
var timedCalls = []string{"create", "lookup", "pause"}

// anySource gives half of the creates the template that is under the policy, and the rest a random image.
func (f *fleet) anySource() string {
	if rand.N(2) == 0 {
		return "base"
	}
	return catalogImage(rand.N(f.seeds.held.Images)).String()
}

func (f *fleet) create(ctx context.Context, id *string) error {
	sb, err := f.nodes.api.CreateSandbox(ctx, client.CreateSandboxRequest{Template: f.anySource(), TimeoutSeconds: lifetimeSeconds})
	*id = sb.ID
	return err
}

func (f *fleet) pause(ctx context.Context, id *string) error {
	_, err := f.nodes.api.Pause(ctx, *id, client.PauseRequest{})
	return err
}

func (f *fleet) delete(ctx context.Context, id *string) error {
	return f.nodes.api.DeleteSandbox(ctx, *id)
}

// warmUp fills the records of ended sandboxes, so that each later delete also removes one.
func (f *fleet) warmUp(ctx context.Context) error {
	_, err := f.load(ctx, upTo(f.size(f.Calls, 10_000)), f.create, f.delete)
	return err
}

// timeCalls has each client create a sandbox, reach a random running one through a follower's gateway,
// and then pause and delete its own. It returns the times of all samples' calls, after one round of warm-up.
func (f *fleet) timeCalls(ctx context.Context, prefix string) (latencies, error) {
	gateway, err := f.nodes.clientOf(f.follower())
	if err != nil {
		return nil, err
	}
	browser := keepAlive(f.Clients)
	defer browser.CloseIdleConnections()
	lookUp := func(ctx context.Context, _ *string) error {
		i := 1 + rand.N(min(f.seeds.held.Running, f.Running)-1)
		url, header := gateway.Gateway(client.Sandbox{ID: runningID.of(i), AccessToken: runningToken.of(i)}, client.AgentPort)
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, url+"/envs", nil)
		if err != nil {
			return err
		}
		req.Header = header
		res, err := browser.Do(req)
		if err != nil {
			return err
		}
		defer res.Body.Close()
		body, err := io.ReadAll(res.Body)
		if res.StatusCode != http.StatusOK {
			return fmt.Errorf("the gateway answered %s: %s", res.Status, body)
		}
		return err
	}
	all := make(latencies, len(timedCalls))
	for round := range f.Samples + 1 {
		took, err := f.load(ctx, upTo(f.Calls), f.create, lookUp, f.pause, f.delete)
		if err != nil {
			return nil, err
		}
		for step := 0; round > 0 && step < len(all); step++ {
			all[step] = append(all[step], took[step]...)
			f.report.addTime(prefix+timedCalls[step]+"_p50", took.quantile(step, 0.5))
			f.report.addTime(prefix+timedCalls[step]+"_p99", took.quantile(step, 0.99))
		}
	}
	return all, nil
}

// leaderCPU returns all the processor time that the leader uses while do runs, and how long that took.
func (f *fleet) leaderCPU(do func() error) (used, elapsed time.Duration, err error) {
	pid, began := f.leader.cmd.Process.Pid, time.Now()
	before, err := cpuTime(pid)
	if err == nil {
		err = do()
	}
	if err != nil {
		return 0, 0, err
	}
	after, err := cpuTime(pid)
	return after - before, time.Since(began), err
}

// measureCreateCPU divides the leader's time by the creates that were made in it. With a large heap, one
// collection of Go's garbage pays for thousands of creates. So the count begins and ends with one.
func (f *fleet) measureCreateCPU(ctx context.Context) error {
	var begun atomic.Int64
	var over atomic.Bool
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	failed := make(chan error, 1)
	go func() {
		_, err := f.load(ctx, func() bool { begun.Add(1); return !over.Load() }, f.create, f.delete)
		failed <- err
		cancel()
	}()
	awaitCollectionAfter := func(creates int64) error {
		var last float64
		return f.awaitLeader(ctx, "the leader has collected its garbage", func(m metrics) bool {
			collected := last > 0 && m[garbageCount] > last
			last = m[garbageCount]
			return begun.Load() >= creates && (collected || f.Small)
		})
	}
	var used, elapsed time.Duration
	err := awaitCollectionAfter(1)
	first := begun.Load()
	if err == nil {
		used, elapsed, err = f.leaderCPU(func() error { return awaitCollectionAfter(first + int64(f.Samples*f.Calls)) })
	}
	creates := float64(begun.Load() - first)
	over.Store(true)
	if err := errors.Join(<-failed, err); err != nil {
		return err
	}
	f.report.add("create_cpu", unitMilliseconds, milliseconds(used)/creates)
	f.report.add("create_rate", "1/s", creates/elapsed.Seconds())
	return nil
}

func (f *fleet) measureIdleCPU(ctx context.Context) error {
	used, elapsed, err := f.leaderCPU(func() error {
		await.Sleep(ctx, fromMilliseconds(f.IdleMS))
		return ctx.Err()
	})
	f.report.add("idle_cpu", "cores", used.Seconds()/elapsed.Seconds())
	return err
}

func fromMilliseconds(ms float64) time.Duration { return time.Duration(ms * float64(time.Millisecond)) }

func (f *fleet) snapshotUnderLoad(ctx context.Context) error {
	return f.createDuring(ctx, f.nodes.api, f.anySource, "snapshot", func() error { return f.nodes.api.Compact(ctx) })
}

// oneAtATime makes a host work on each call for that long, and on one call at a time.
func oneAtATime(each time.Duration) simhost.Hook {
	var mu sync.Mutex
	var busyUntil time.Time
	return func(ctx context.Context, serve func()) error {
		mu.Lock()
		wait := max(0, time.Until(busyUntil)) + each
		busyUntil = time.Now().Add(wait)
		mu.Unlock()
		if !await.Sleep(ctx, wait) {
			return ctx.Err()
		}
		serve()
		return nil
	}
}

// timeMassPause lets sandboxes of every host fall idle at once, and waits until the policy has paused
// them, their captures are recorded as durable, and their VMs are gone.
func (f *fleet) timeMassPause(ctx context.Context) error {
	hosts, each := f.nodes.hosts, fromMilliseconds(f.PauseMS)
	for _, h := range hosts.all {
		h.Intercept(string(hostrpc.Capture), oneAtATime(each))
		defer h.Intercept(string(hostrpc.Capture), nil)
	}
	used, elapsed, err := f.leaderCPU(func() error {
		for i := f.Running; i < f.Running+f.FallIdle; i++ {
			if err := f.hostOf(i).SetIdle(f.seeds.vm(i), idleLimit); err != nil {
				return err
			}
		}
		return f.awaitLeader(ctx, "the idle sandboxes are paused", func(m metrics) bool {
			return m.holdings() == f.holdings && m[notDurable] == 0 && hosts.vms() == f.Running
		})
	})
	mostOnAHost := (f.FallIdle + f.Hosts - 1) / f.Hosts
	f.report.addTime("mass_pause", elapsed)
	f.report.addTime("mass_pause_floor", time.Duration(mostOnAHost)*each)
	f.report.addTime("mass_pause_cpu_per_pause", used/time.Duration(f.FallIdle))
	return err
}

// timeFailover kills the leader, and asks a follower for a sandbox until it gets one.
func (f *fleet) timeFailover(ctx context.Context) error {
	nodes := f.nodes
	api, err := nodes.clientOf(f.follower())
	if err != nil {
		return err
	}
	nodes.notePeakMemory()
	began := time.Now()
	// Waiting for the process would add the time that the kernel takes to free its memory.
	if err := f.leader.cmd.Process.Kill(); err != nil {
		return err
	}
	defer f.leader.kill()
	nodes.all = slices.DeleteFunc(nodes.all, func(n *nodeProcess) bool { return n == f.leader })
	nodes.spreadHosts() // as hostd moves on after one failed report
	var sb client.Sandbox
	if err := nodes.await(ctx, "a create succeeds", func() bool {
		sb, err = api.CreateSandbox(ctx, client.CreateSandboxRequest{Template: "base"})
		return err == nil
	}); err != nil {
		return err
	}
	f.report.addTime("failover", time.Since(began))
	if err := errors.Join(api.DeleteSandbox(ctx, sb.ID), f.findLeader(ctx)); err != nil {
		return err
	}
	if err := f.awaitTakeover(ctx); err != nil {
		return err
	}
	f.report.addTime("takeover", time.Since(began))
	// The new leader must also bear the load, and keep every sandbox.
	_, err = f.load(ctx, upTo(f.Calls), f.create, f.delete)
	return errors.Join(err, f.awaitLeader(ctx, "the deleted sandboxes' VMs are gone", func(metrics) bool { return nodes.hosts.vms() <= f.Running }))
}

// countCollection deletes paused sandboxes, and counts the store's requests until regular passes have
// freed all their data. An audit first shows collection what was seeded, and frees any other garbage.
func (f *fleet) countCollection(ctx context.Context, prefix string) error {
	store, began := f.nodes.hosts.store, time.Now()
	if _, err := f.nodes.api.Collect(ctx); err != nil {
		return err
	}
	f.report.addTime(prefix+"audit", time.Since(began))
	before, first := store.Requests(), f.seeds.held.Paused-f.Freed
	var deleted atomic.Int64
	if _, err := f.load(ctx, upTo(f.Freed), func(ctx context.Context, _ *string) error {
		return f.nodes.api.DeleteSandbox(ctx, pausedID.of(first+int(deleted.Add(1))-1))
	}); err != nil {
		return err
	}
	err := f.nodes.await(ctx, "the captures are freed", func() bool {
		for i := first; i < first+f.Freed; i++ {
			if store.Has(string(appendPausedCapture(nil, i))) {
				return false
			}
		}
		return store.Leftovers() == 0
	})
	f.report.add(prefix+"collection_requests", "requests", float64(store.Requests()-before))
	return err
}
