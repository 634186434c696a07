package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/warren-vm/warren/internal/bench"
)

func (a *app) bench() *cobra.Command {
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
		cmd.Flags().BoolVar(&cfg.Small, "small", false, "run at the smallest sizes, only to see that it works")
		if b.Name == bench.ControlName {
			given = hostFlags(cmd.Flags())
			controlFlags(cmd.Flags(), &cfg.Control)
		} else {
			given = hostFlags(cmd.Flags(), "vmm", "kernel", "assets-dir")
		}
		commands = append(commands, cmd)
	}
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

func (a *app) printReport(r *bench.Report) error {
	figures := [][]any{{"FIGURE", "VALUE", "95% INTERVAL"}}
	for _, f := range r.Figures {
		figures = append(figures, []any{f.Key, f.Value, fmt.Sprintf("%v to %v", f.Low, f.High)})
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
	e := r.Environment
	if r.Sizes != nil {
		return a.result(r, align(figures), "", align(series), "", fmt.Sprintf("%+v on %d x %s, %d MiB, Linux %s", r.Sizes, e.CPUCount, e.CPU, e.MemoryMB, e.Kernel))
	}
	return a.result(r, align(figures), "", align(series), "", align(phases), "",
		fmt.Sprintf("%s %s (%s) on %d x %s, %d MiB, Linux %s; guests of %d vCPUs and %d MiB",
			e.VMM, e.VMMVersion, e.Accelerator, e.CPUCount, e.CPU, e.MemoryMB, e.Kernel, e.GuestCPUCount, e.GuestMemoryMB))
}
