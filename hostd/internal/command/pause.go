package command

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/hostd/internal/daemon"
	"github.com/warren-vm/warren/internal/flagenv"
)

func newPauseCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "pause",
		Short: "Pause this host's sandboxes, before its storage server stops",
		Long: `Pause this host's sandboxes, and wait for their uploads. The host then starts none until its
storage server has restarted, or a minute has passed. The unit warren-volumes runs this when it stops.

While hostd runs, only --data-dir matters. Otherwise this command does hostd's part, and needs its flags.`,
		Args: cobra.NoArgs,
		// RunE reads the environment itself, so that a mistake in a variable that it does not need cannot prevent the
		// pause.
		PersistentPreRun: func(*cobra.Command, []string) {},
	}
	config := daemonFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		badVariables := flagenv.Apply(cmd.Flags())
		cfg, badFlag := config()
		return daemon.Pause(cmd.Context(), cfg, errors.Join(badVariables, badFlag))
	}
	return cmd
}
