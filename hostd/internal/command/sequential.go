package command

import (
	"encoding/json"
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/hostd/internal/bench/floor"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/block"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
)

// newSequentialCommand is what `warren bench cold` runs beside a host, to read a drive with no guest.
func newSequentialCommand() *cobra.Command {
	var dataDir string
	front := storageapi.Auto
	served := func() slot.ServedFiles { return slot.ServedFiles{Dir: dataDir, Client: storageapi.NewClient(dataDir)} }
	cmd := &cobra.Command{Use: "sequential", Short: "Time a drive's sequential reads for `warren bench cold`", Hidden: true}
	cmd.PersistentFlags().StringVar(&dataDir, "data-dir", "", "the host's data directory")
	cmd.PersistentFlags().Var(&front, "block", "the host's front end for drives")
	cmd.AddCommand(&cobra.Command{
		Use:   "store FILE",
		Short: "Put a file in the store as a drive, and print its capture's ID",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			capture, err := floor.StoreDrive(cmd.Context(), served(), args[0])
			if err != nil {
				return err
			}
			return json.NewEncoder(cmd.OutOrStdout()).Encode(capture)
		},
	}, &cobra.Command{
		Use:   "read CAPTURE",
		Short: "Read a capture's root drive, and print the time and a checksum",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			files := served()
			if files.Block, err = block.Choose(cmd.Context(), files, front, slog.New(slog.DiscardHandler)); err != nil {
				return err
			}
			read, err := floor.ReadDrive(cmd.Context(), files, args[0])
			if err != nil {
				return err
			}
			return json.NewEncoder(cmd.OutOrStdout()).Encode(read)
		},
	})
	return cmd
}
