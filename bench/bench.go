// Package bench measures Warren, through its public API, against a floor: the bare VMM on plain,
// warm files.
//
// Both sides start from the same capture, get the same warm-up, and take turns in one run. Every
// timed step begins on a quiet machine, so that neither side pays for the other's background work.
// No sample is dropped, and a step that fails ends the run.
package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/warren-vm/warren/cli/dev"
	"github.com/warren-vm/warren/controlplane/client"
)

// Benchmark is one measurement.
type Benchmark struct {
	Name    string
	Summary string
	// Samples is the default number of samples.
	Samples int

	needsFloor bool
	measure    func(context.Context, *run) error
}

// All returns the benchmarks.
func All() []Benchmark {
	return []Benchmark{
		{VMMName, "Pause, checkpoint and restore on Firecracker at native speed, with a tiny guest", 9, false, measureVMM},
		{"start", "Create until the first command's output, with and without a pool", 100, true, measureStart},
		{"pause", "Pause, checkpoint and resume with 64 MiB of changed memory", 20, true, measurePause},
		{"resume", "Resume 16 sandboxes at once until each has answered", 10, true, measureResume},
		{"fork", "Fork 16 children until each has answered", 20, true, measureFork},
		{"chain", "The last captures of a long chain against the first", 20, false, measureChain},
		{coldName, "A first command on an empty cache, from a 2 GiB image in S3", 3, false, measureCold},
		{DensityName, "The memory of 40 idle sandboxes of 1 GiB, before and after a resume", 10, false, measureDensity},
		{"gateway", "The latency and throughput that the gateway and hostd add", 20, true, measureGateway},
		{EgressName, "The latency and throughput that the egress proxy adds, with no VM", 15, false, measureEgress},
		{"docker", "Create, start and a first exec through the Docker endpoint, against the same through Warren's API", 100, false, measureDocker},
		{"scale", "Time and memory per unit at ten times the usual sizes", 3, false, measureScale},
		{"disk", "Direct reads and writes in a guest, over 20 layers, against a raw file", 7, false, measureDisk},
		{ControlName, "Creates and deletes on three nodes with simulated hosts, and a large catalog of images", 10, false, measureControl},
		{FleetName, "Three nodes and 500 simulated hosts that hold a million sandboxes and 1.5 million different images", 5, false, measureFleet},
	}
}

// HasVMs reports whether the benchmark runs VMs, and so takes a host's flags.
func (b Benchmark) HasVMs() bool { return b.Name != ControlName && b.Name != FleetName }

// Config describes one run.
type Config struct {
	Samples int
	// Small runs at the smallest sizes, which shows only that the benchmark works.
	Small bool
	// HostFlags are given to both hostd and the floor, by name.
	HostFlags map[string]string
	// Control is for the benchmark of that name.
	Control ControlSizes
	// Fleet is for the benchmark of that name.
	Fleet FleetOptions
	// Density is for the benchmark of that name.
	Density DensitySizes
	// Progress receives a line for each round.
	Progress io.Writer
}

const (
	readyTimeout = 10 * time.Minute
	// stepTimeout bounds a trial, or a wait between trials.
	stepTimeout = 20 * time.Minute
	// lifetimeSeconds is the sandboxes' timeout, long enough that none expires during a step.
	lifetimeSeconds = 3600
)

// run is the state of one benchmark.
type run struct {
	Config
	name     string
	dataDir  string
	config   dev.Config
	objects  *objectServer
	cluster  *dev.Cluster
	api      *client.Client
	template client.Template
	floor    *floor
	cgroup   *memoryCgroup
	report   Report
}

// Run starts a Warren in a temporary directory, measures it, and removes it again. The process
// should be in namespaces of its own; see Isolate.
func (b Benchmark) Run(ctx context.Context, cfg Config) (_ *Report, err error) {
	if err := checkSamples(cfg.Samples); err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "warren-bench-")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	if err := os.Chmod(dir, 0o711); err != nil { // VMMs run under other users
		return nil, err
	}

	r := &run{Config: cfg, name: b.Name, dataDir: dir, report: Report{Benchmark: b.Name, Samples: cfg.Samples, Small: cfg.Small}}
	if !b.HasVMs() || b.Name == VMMName || b.Name == EgressName { // they start what they need
		if err := b.measure(ctx, r); err != nil {
			return nil, err
		}
		return &r.report, nil
	}
	r.say("starting Warren in %s", dir)
	var log tail
	r.config = dev.Config{DataDir: dir, Listen: "127.0.0.1:0", HostFlags: cfg.HostFlags, Log: &log}
	if b.Name == coldName {
		stop, err := r.useS3()
		if err != nil {
			return nil, err
		}
		defer stop()
	}
	if b.Name == DensityName {
		if r.cgroup, err = r.enterCgroup(); err != nil {
			return nil, err
		}
		defer func() { err = errors.Join(err, r.cgroup.remove()) }()
	}
	if r.cluster, err = dev.Start(ctx, r.config); err != nil {
		return nil, err
	}
	defer func() {
		if r.cluster != nil { // it is nil after a restart that failed
			err = errors.Join(err, r.cluster.Close())
		}
	}()
	if err := r.prepare(ctx); err != nil {
		return nil, err
	}
	if b.needsFloor {
		err = r.withFloor(ctx, b.measure)
	} else {
		err = b.measure(ctx, r)
	}
	if err != nil {
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		return nil, fmt.Errorf("%w\nThe end of Warren's log:\n%s", err, log.String())
	}
	if n := r.report.Environment.BusyStarts; n > 0 {
		r.say("the machine was not quiet before %d timed steps, so other work is in these figures", n)
	}
	return &r.report, nil
}

func checkSamples(n int) error {
	if n < 1 || n > 100_000 {
		return errors.New("the number of samples must be from 1 to 100000")
	}
	return nil
}

// restart stops the cluster, calls meanwhile unless it is nil, and starts the cluster again.
func (r *run) restart(ctx context.Context, meanwhile func() error) error {
	ctx, cancel := context.WithTimeout(ctx, readyTimeout)
	defer cancel()
	err := r.cluster.Close()
	if r.cluster = nil; err == nil && meanwhile != nil {
		err = meanwhile()
	}
	if err != nil {
		return err
	}
	if r.cluster, err = dev.Start(ctx, r.config); err != nil {
		return err
	}
	if err := r.cluster.WaitReady(ctx); err != nil {
		return err
	}
	return r.connect()
}

// prepare waits for the cluster, and notes what it runs on.
func (r *run) prepare(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, readyTimeout)
	defer cancel()
	if err := r.cluster.WaitReady(ctx); err != nil {
		return err
	}
	if err := r.connect(); err != nil {
		return err
	}
	if r.template, err = r.api.Template(ctx, "base"); err != nil {
		return err
	}
	hosts, err := r.api.Hosts(ctx)
	if err != nil {
		return err
	}
	if len(hosts) != 1 {
		return fmt.Errorf("the cluster has %d hosts, not one", len(hosts))
	}
	r.report.Environment = describe(hosts[0], r.template)
	return nil
}

// size returns small in a run with --small, and otherwise usual.
func (r *run) size(small, usual int) int {
	if r.Small {
		return small
	}
	return usual
}

func (r *run) say(format string, args ...any) {
	_, _ = fmt.Fprintf(r.Progress, "%s: %s\n", r.name, fmt.Sprintf(format, args...))
}

// record takes one value of a series.
type record func(series string, elapsed time.Duration)

// trial takes one sample, and leaves nothing running.
type trial func(context.Context, record) error

// alternate runs each trial once to warm up, and then once per sample. The order rotates, so that
// no trial is always first.
func (r *run) alternate(ctx context.Context, phase string, trials ...trial) error {
	for round := range r.Samples + 1 {
		progress := fmt.Sprintf("%s %d/%d", phase, round, r.Samples)
		if round == 0 {
			progress = phase + " warm-up"
		}
		var values string
		keep := func(series string, elapsed time.Duration) {
			if !strings.Contains(series, phaseSeparator) {
				values += fmt.Sprintf("  %s %.1f ms", series, milliseconds(elapsed))
			}
			if round > 0 {
				r.report.addTime(series, elapsed)
			}
		}
		for i := range trials {
			step, cancel := context.WithTimeout(ctx, stepTimeout)
			err := trials[(i+round)%len(trials)](step, keep)
			cancel()
			if err != nil {
				return fmt.Errorf("%s: %w", progress, err)
			}
		}
		r.say("%s%s", progress, values)
	}
	return nil
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
