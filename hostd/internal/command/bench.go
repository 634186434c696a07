package command

import (
	"encoding/json"
	"errors"
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/hostd/internal/bench/diskload"
	"github.com/warren-vm/warren/hostd/internal/bench/floor"
	"github.com/warren-vm/warren/hostd/internal/bench/vmmbench"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/block"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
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

// newLoadCommand is what `warren bench disk` runs in a guest, on a copy of this program.
func newLoadCommand() *cobra.Command {
	var areaMiB, layer, layers int
	cmd := &cobra.Command{
		Use:    "disk-load FILE",
		Short:  "Overwrite and time a file for `warren bench disk`",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if areaMiB <= 0 || areaMiB%4 != 0 || layer < 0 || layers < 0 {
				return errors.New("--area-mib must be a positive multiple of 4, and --layer and --layers cannot be negative")
			}
			target := diskload.Target{Path: args[0], AreaBytes: int64(areaMiB) << 20}
			if layers > 0 {
				return target.WriteLayer(layer, layers)
			}
			times, err := target.Measure()
			if err != nil {
				return err
			}
			return json.NewEncoder(cmd.OutOrStdout()).Encode(times)
		},
	}
	cmd.Flags().IntVar(&areaMiB, "area-mib", 0, "the size of each of the file's four areas")
	cmd.Flags().IntVar(&layers, "layers", 0, "write one of so many layers, instead of measuring")
	cmd.Flags().IntVar(&layer, "layer", 0, "the layer to write")
	return cmd
}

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
