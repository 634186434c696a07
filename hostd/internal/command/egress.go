package command

import (
	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/hostd/internal/bench/egressbench"
	"github.com/warren-vm/warren/hostd/internal/vm/egress"
)

func newEgressCommand() *cobra.Command {
	return &cobra.Command{
		Use:    egress.Subcommand + " DATA-DIR",
		Short:  "Run the egress proxy, which hostd starts by itself",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE:   func(cmd *cobra.Command, args []string) error { return egress.Serve(cmd.Context(), args[0]) },
	}
}

func newEgressTrialsCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "egress-trials DIR",
		Short:  "Run the trials of `warren bench egress`",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return egressbench.Run(cmd.Context(), args[0], newLogger(), cmd.InOrStdin(), cmd.OutOrStdout())
		},
	}
}
