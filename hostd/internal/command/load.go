package command

import (
	"encoding/json"
	"errors"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/hostd/internal/bench/diskload"
)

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
