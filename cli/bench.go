package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/warren-vm/warren/bench"
)

const smallUsage = "run at the smallest sizes, only to see that it works"

var benchHostFlags = []string{"vmm", "kernel", "assets-dir", "block"}

func benchCommand(a *app) *cobra.Command {
	var commands []*cobra.Command
	for _, b := range bench.All() {
		cfg := bench.Config{Progress: a.stderr}
		var given func() map[string]string
		cmd := local(b.Name, b.Summary, func(cmd *cobra.Command) error {
			ctx, stop := interruptible(cmd.Context())
			defer stop()
			inside, code, err := bench.Isolate(ctx)
			if err != nil {
				return err
			}
			if !inside {
				return exitCode(code)
			}
			cfg.HostFlags = given()
			report, err := b.Run(ctx, cfg)
			if report != nil { // even if the clean-up failed
				err = errors.Join(err, a.printReport(report))
			}
			return err
		})
		cmd.Flags().IntVar(&cfg.Samples, "samples", b.Samples, "number of samples")
		cmd.Flags().BoolVar(&cfg.Small, "small", false, smallUsage)
		if b.Name == bench.DensityName {
			cmd.Flags().IntVar(&cfg.Density.Sandboxes, "sandboxes", bench.DefaultDensitySizes.Sandboxes, "number of sandboxes")
			cmd.Flags().DurationVar(&cfg.Density.Idle, "idle", bench.DefaultDensitySizes.Idle, "how long the sandboxes idle before each measurement")
		}
		if b.Name == bench.ControlName {
			controlFlags(cmd.Flags(), &cfg.Control)
		}
		if b.Name == bench.FleetName {
			fleetFlags(cmd.Flags(), &cfg.Fleet)
		}
		if b.HasVMs() {
			given = hostFlags(cmd.Flags(), benchHostFlags...)
		} else {
			given = hostFlags(cmd.Flags())
		}
		commands = append(commands, cmd)
	}
	commands = append(commands, benchAllCommand(a),
		benchRenderCommand(a, "report FILE...", "Print a report in Markdown from saved JSON results", func(r *bench.Results) (string, error) { return r.Markdown(), nil }),
		benchRenderCommand(a, "chart FILE...", "Print a chart in SVG from saved JSON results", (*bench.Results).Chart))
	return group("bench", "Measure Warren against the bare VMM", commands...)
}

func controlFlags(flags *pflag.FlagSet, sizes *bench.ControlSizes) {
	full := bench.DefaultControlSizes
	flags.IntVar(&sizes.Hosts, "hosts", full.Hosts, "number of simulated hosts")
	flags.IntVar(&sizes.Clients, "clients", full.Clients, "number of clients")
	flags.IntVar(&sizes.Images, "images", full.Images, "number of image records in the large catalog")
	flags.IntVar(&sizes.Contents, "contents", full.Contents, "number of different disks that the images have")
	flags.IntVar(&sizes.Calls, "calls", full.Calls, "number of creates in one sample")
}

func fleetFlags(flags *pflag.FlagSet, options *bench.FleetOptions) {
	full := bench.DefaultFleetOptions
	flags.Float64Var(&options.Scale, "scale", full.Scale, "the `factor` for the numbers of hosts, sandboxes and images")
	flags.DurationVar(&options.Idle, "idle", full.Idle, "how long the idle leader is watched")
	flags.DurationVar(&options.PauseTime, "pause-time", full.PauseTime, "how long a host works on each pause of the mass pause")
}

func (a *app) printReport(r *bench.Report) error {
	figures := [][]any{{"FIGURE", "VALUE", "95% INTERVAL", "TARGET"}}
	for _, f := range r.Figures {
		var verdict string
		if target, ok := bench.TargetOf(r.Benchmark, f.Key); ok && !r.Small {
			verdict = fmt.Sprintf("%s: %s", target, target.Verdict(f.Value))
		}
		figures = append(figures, []any{f.Key, f.Value, fmt.Sprintf("%v to %v", f.Low, f.High), verdict})
	}
	series := [][]any{{"SERIES", "P50", "P99", "UNIT", "SAMPLES"}}
	phases := [][]any{{"SERIES", "PHASE", "P50 (MS)", "MEAN"}}
	for _, s := range r.Series {
		sum := s.Summary()
		series = append(series, []any{s.Name, sum.P50, sum.P99, sum.Unit, sum.Samples})
		for _, p := range sum.Phases {
			phases = append(phases, []any{s.Name, p.Name, p.P50, p.Mean})
		}
	}
	lines := []string{align(figures), "", align(series), ""}
	if len(phases) > 1 {
		lines = append(lines, align(phases), "")
	}
	if r.Sizes != nil {
		sizes, _ := json.Marshal(r.Sizes) // they are numbers
		lines = append(lines, "Sizes: "+string(sizes))
	}
	e := r.Environment
	machine := fmt.Sprintf("%s, Linux %s", e, e.Kernel)
	if e.VMM != "" {
		machine += fmt.Sprintf("; guests of %d vCPUs and %d MiB", e.GuestCPUCount, e.GuestMemoryMB)
	}
	return a.result(r, append(lines, machine)...)
}

func benchAllCommand(a *app) *cobra.Command {
	cfg := bench.SuiteConfig{Config: bench.Config{Progress: a.stderr}}
	var given func() map[string]string
	cmd := local("all", "Run every benchmark, and print a report in Markdown", func(cmd *cobra.Command) (err error) {
		ctx, stop := interruptible(cmd.Context())
		defer stop()
		if err := bench.CheckMachine(); err != nil {
			return err
		}
		if cfg.Program, err = os.Executable(); err != nil {
			return err
		}
		cfg.HostFlags = given()
		suite, err := bench.RunSuite(ctx, cfg)
		if suite == nil {
			return err
		}
		var results bench.Results
		return errors.Join(err, results.Add(suite), a.result(suite, results.Markdown()))
	})
	flags := cmd.Flags()
	flags.IntVar(&cfg.Samples, "samples", 0, "number of samples (default each benchmark's own)")
	flags.BoolVar(&cfg.Small, "small", false, smallUsage)
	flags.StringSliceVar(&cfg.Only, "only", nil, "the `names` of the benchmarks to run, with commas between")
	flags.StringVar(&cfg.Save, "save", "", "a `file` that gets the results so far, as JSON, after each benchmark")
	given = hostFlags(flags, benchHostFlags...)
	return cmd
}

// benchRenderCommand makes a command that prints a document about saved results.
func benchRenderCommand(a *app, use, short string, render func(*bench.Results) (string, error)) *cobra.Command {
	return &cobra.Command{
		Use:   use,
		Short: short,
		Args:  arguments(use),
		RunE: func(cmd *cobra.Command, paths []string) error {
			if a.output == formatJSON {
				return errors.New(cmd.Name() + " reads JSON, and has no JSON form itself")
			}
			results, err := bench.ReadResults(paths)
			if err != nil {
				return err
			}
			document, err := render(results)
			if err != nil {
				return err
			}
			return a.result(nil, document)
		},
	}
}
