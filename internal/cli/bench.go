package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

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
		given = hostFlags(cmd.Flags(), "vmm", "kernel", "assets-dir")
		commands = append(commands, cmd)
	}
	return group("bench", "Measure Warren against the bare VMM", commands...)
}

func (a *app) printReport(r *bench.Report) error {
	figures := [][]any{{"FIGURE", "VALUE", "95% INTERVAL"}}
	for _, f := range r.Figures {
		figures = append(figures, []any{f.Key, f.Value, fmt.Sprintf("%v to %v", f.Low, f.High)})
	}
	series := [][]any{{"SERIES", "P50", "P99", "UNIT", "SAMPLES"}}
	for _, s := range r.Series {
		sum := s.Summary()
		series = append(series, []any{s.Name, sum.P50, sum.P99, sum.Unit, sum.Samples})
	}
	e := r.Environment
	return a.result(r, align(figures), "", align(series), "",
		fmt.Sprintf("%s %s (%s) on %d x %s, %d MiB, Linux %s; guests of %d vCPUs and %d MiB",
			e.VMM, e.VMMVersion, e.Accelerator, e.CPUCount, e.CPU, e.MemoryMB, e.Kernel, e.GuestCPUCount, e.GuestMemoryMB))
}
