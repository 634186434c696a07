package cli

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/bench"
)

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
