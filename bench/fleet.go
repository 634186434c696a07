package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
)

// FleetName is the benchmark of a control plane that holds a very large fleet. It has no VMs.
const FleetName = "fleet"

// FleetOptions are the choices of that benchmark.
type FleetOptions struct {
	// Scale multiplies the numbers of hosts, sandboxes and images, so each host has the same load at any scale.
	Scale float64
	// Idle is how long the idle leader is watched.
	Idle time.Duration
	// PauseTime is how long a host works on each pause of the mass pause. It does one after another.
	PauseTime time.Duration
}

// DefaultFleetOptions are those of the published figures. Go collects garbage at least every two
// minutes, so the idle time includes a collection. The pause time is that of a durable pause in
// docs/performance.md.
var DefaultFleetOptions = FleetOptions{Scale: 1, Idle: 2 * time.Minute, PauseTime: 316 * time.Millisecond}

// holdings is what a cluster holds.
type holdings struct {
	Running int `json:"running"`
	Paused  int `json:"paused"`
	Images  int `json:"images"`
}

type fleetSizes struct {
	Hosts   int `json:"hosts"`
	Clients int `json:"clients"`
	// The holdings are those after the mass pause, which pauses FallIdle sandboxes.
	holdings
	FallIdle int `json:"fall_idle"`
	// Calls is the number of calls of each kind in one sample, and Freed that of the captures whose collection is counted.
	Calls   int     `json:"calls"`
	Freed   int     `json:"freed"`
	IdleMS  float64 `json:"idle_ms"`
	PauseMS float64 `json:"pause_ms"`
}

func (o FleetOptions) sizes() (fleetSizes, error) {
	if !(o.Scale >= 0.01 && o.Scale <= 100) || o.Idle <= 0 || o.PauseTime <= 0 {
		return fleetSizes{}, errors.New("the scale must be from 0.01 to 100, and the idle time and the pause time must be positive")
	}
	scaled := func(n float64) int { return int(math.Round(n * o.Scale)) }
	return fleetSizes{
		Hosts: scaled(500), Clients: 64, holdings: holdings{scaled(400_000), scaled(600_000), scaled(1_500_000)}, FallIdle: scaled(50_000),
		Calls: 2000, Freed: 1000, IdleMS: milliseconds(o.Idle), PauseMS: milliseconds(o.PauseTime),
	}, nil
}

var smallFleet = fleetSizes{Hosts: 3, Clients: 4, holdings: holdings{60, 90, 200}, FallIdle: 12, Calls: 8, Freed: 8, IdleMS: 1000, PauseMS: 5}

// idleLimit is the policy's pause_after_idle. No sandbox reaches it by itself during a run.
const idleLimit = time.Hour

// fleet is the state of that benchmark.
type fleet struct {
	simulation
	fleetSizes
	nodes *nodeSet
	seeds seeds
	// leader is the node that nodes.api calls, and term the one that it was seen to lead in.
	leader *nodeProcess
	term   float64
	// elections counts those that the benchmark did not cause.
	elections float64
}

func measureFleet(ctx context.Context, r *run) (err error) {
	f := &fleet{fleetSizes: smallFleet}
	if !r.Small {
		if f.fleetSizes, err = r.Fleet.sizes(); err != nil {
			return err
		}
	}
	r.report.Sizes, f.simulation = f.fleetSizes, simulation{run: r, hostCount: f.Hosts, clients: f.Clients}
	f.nodes = f.newNodeSet("nodes")
	defer f.nodes.stop()
	if err := f.startCluster(ctx); err != nil {
		return err
	}
	// Each count of a collection deletes some paused sandboxes, and the mass pause adds some.
	almostEmpty := holdings{f.Hosts + 1, f.Hosts + 1 + f.Freed, min(smallCatalog, f.Images/10)}
	full := holdings{f.Running + f.FallIdle, f.Paused - f.FallIdle + 2*f.Freed, f.Images}
	var empty, loaded latencies
	for _, step := range []struct {
		name string
		do   func(context.Context) error
	}{
		{"make the model records", f.makeModels},
		{"seed an almost empty cluster", func(ctx context.Context) error { return f.seed(ctx, almostEmpty) }},
		{"count a collection's requests", func(ctx context.Context) error { return f.countCollection(ctx, "empty_") }},
		{"warm up", f.warmUp},
		{"time calls", func(ctx context.Context) (err error) { empty, err = f.timeCalls(ctx, "empty_"); return err }},
		{"seed the full cluster", func(ctx context.Context) error { return f.seed(ctx, full) }},
		{"count a collection's requests", func(ctx context.Context) error { return f.countCollection(ctx, "") }},
		{"time a mass pause", f.timeMassPause},
		{"time calls", func(ctx context.Context) (err error) { loaded, err = f.timeCalls(ctx, ""); return err }},
		{"measure the leader's CPU for a create", f.measureCreateCPU},
		{"write a Raft snapshot under load", f.snapshotUnderLoad},
		{"measure the idle leader's CPU", f.measureIdleCPU},
		{"time a failover", f.timeFailover},
	} {
		if err := f.runStep(ctx, step.name, step.do); err != nil {
			return err
		}
	}
	f.nodes.notePeakMemory()
	return f.addFigures(ctx, empty, loaded)
}

// runStep counts the elections that happen during the step, and makes sure that the next calls the leader.
func (f *fleet) runStep(ctx context.Context, name string, do func(context.Context) error) error {
	limited, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	// This process has the simulated store and hosts, and takes seconds to collect its garbage.
	runtime.GC()
	began := time.Now()
	f.say("%s", name)
	err := do(limited)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		return f.nodes.withLogs(fmt.Errorf("%s: %w", name, err))
	}
	before := f.term
	if err := f.findLeader(limited); err != nil {
		return err
	}
	f.elections += f.term - before
	f.say("  that took %.1f s; the leader has %d MiB, and there were %v elections so far",
		time.Since(began).Seconds(), statusField(f.leader.cmd.Process.Pid, "VmRSS")>>10, f.elections)
	return nil
}

// startCluster starts three nodes and the hosts, and puts the base template's sandboxes under a policy.
func (f *fleet) startCluster(ctx context.Context) (err error) {
	nodes := f.nodes
	if err := nodes.start(ctx); err != nil {
		return err
	}
	for range 2 {
		if _, err := nodes.join(ctx); err != nil {
			return err
		}
	}
	if nodes.hosts, err = nodes.addHosts(ctx); err != nil {
		return err
	}
	nodes.spreadHosts()
	policy, err := nodes.api.CreateSnapshotPolicy(ctx, client.SnapshotPolicySpec{
		Name: "fleet", Interval: "24h", KeepLast: 3, PauseAfterIdle: idleLimit.String(), OnHostLoss: "restore",
	})
	if err != nil {
		return err
	}
	base, err := nodes.api.Template(ctx, "base")
	if err != nil {
		return err
	}
	if _, err := nodes.api.CreatePool(ctx, client.PoolSpec{Name: "fleet", TemplateID: base.ID, SnapshotPolicyID: policy.ID}); err != nil {
		return err
	}
	return f.findLeader(ctx)
}

// addFigures ends the run with an error if the cluster has lost or gained anything.
func (f *fleet) addFigures(ctx context.Context, empty, loaded latencies) error {
	m, err := f.leader.metrics(ctx)
	if err != nil {
		return err
	}
	held, vms := m.holdings(), f.nodes.hosts.vms()
	if held != f.holdings || vms != f.Running {
		return f.nodes.withLogs(fmt.Errorf("the cluster should hold %+v, but it holds %+v, and its hosts have %d VMs", f.holdings, held, vms))
	}
	report, worst := &f.report, 0.0
	for step, name := range timedCalls {
		before, after := empty.quantile(step, 0.99), loaded.quantile(step, 0.99)
		f.say("the p99 of a %s went from %.1f ms to %.1f ms", name, milliseconds(before), milliseconds(after))
		worst = max(worst, float64(after)/float64(before))
	}
	once := func(series string) float64 { return report.series(series).Values[0] }
	report.addFigure("loaded_ratio", worst)
	report.addFigure("leader_cpu_ms_per_create", once("create_cpu"))
	report.addFigure("leader_idle_cores", once("idle_cpu"))
	report.addFigure("peak_memory_mib", quantile(report.series("peak_memory").Values, 1))
	report.addFigure("failover_ms", once("failover"))
	report.addFigure("mass_pause_ratio", once("mass_pause")/once("mass_pause_floor"))
	report.addFigure("collection_requests_ratio", once("collection_requests")/once("empty_collection_requests"))
	report.addFigure("elections", f.elections)
	report.addFigure("hosts", m[readyHosts])
	report.addFigure("running_sandboxes", float64(held.Running))
	report.addFigure("paused_sandboxes", float64(held.Paused))
	report.addFigure("images", float64(held.Images))
	return nil
}
