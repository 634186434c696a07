package command

import (
	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/hostd/internal/bench/floor"
)

func newFloorCommand() *cobra.Command {
	var cfg floor.Config
	cmd := &cobra.Command{
		Use:    "floor",
		Short:  "Drive bare VMMs for `warren bench`",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cfg.Logger, cfg.Ready = newLogger(), cmd.OutOrStdout()
			return floor.Run(cmd.Context(), cfg)
		},
	}
	f := cmd.Flags()
	dataDirFlag(f, &cfg.DataDir)
	platformFlags(f, &cfg.Options)
	f.StringVar(&cfg.CgroupParent, "cgroup-parent", "", "cgroup that holds the VMMs' cgroups")
	f.StringVar(&cfg.Capture, "capture", "", "the capture to restore")
	f.StringVar(&cfg.Socket, "socket", "", "the Unix socket to listen on")
	return cmd
}
