package command

import (
	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/hostd/internal/bench/vmmbench"
)

func newTinyGuestsCommand() *cobra.Command {
	var cfg vmmbench.Config
	cmd := &cobra.Command{
		Use:    "tiny-guests",
		Short:  "Run the trials of `warren bench vmm`",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cfg.Logger = newLogger()
			return vmmbench.Run(cmd.Context(), cfg, cmd.InOrStdin(), cmd.OutOrStdout())
		},
	}
	dataDirFlag(cmd.Flags(), &cfg.DataDir)
	assetsFlag(cmd.Flags(), &cfg.AssetsDir)
	blockFlag(cmd.Flags(), &cfg.Block)
	return cmd
}
