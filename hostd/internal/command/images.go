package command

import (
	"fmt"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/hostd/internal/image"
	"github.com/warren-vm/warren/hostd/internal/image/registry"
)

// imageFlags adds the flags about images, which fill o before the command runs.
func imageFlags(cmd *cobra.Command, o *image.Options) {
	f := cmd.Flags()
	mirrors := f.StringSlice("registry-mirror", nil, "REGISTRY=URL of a mirror to ask first, such as docker.io=https://mirror.example")
	allowed := f.StringSlice("allow-registry", nil, "registries at private or loopback addresses that every team may pull from, each as NAME[:PORT], IP[:PORT] or CIDR")
	helpers := f.StringSlice("registry-helper", nil, "TEAM@REGISTRY=PROGRAM: let the team, or * for all, pull with the login that a Docker credential helper gives on this host")
	size := f.String("max-layer-size", humanize.IBytes(image.DefaultMaxLayerBytes), "most data in one layer of an image, unpacked")
	f.Int64Var(&o.MaxLayerFiles, "max-layer-files", image.DefaultMaxLayerFiles, "most files in one layer of an image")
	cmd.PreRunE = func(*cobra.Command, []string) (err error) {
		if o.Mirrors, err = parseAll(*mirrors, registry.ParseMirror); err != nil {
			return fmt.Errorf("--registry-mirror: %w", err)
		}
		if o.Allowed, err = parseAll(*allowed, registry.ParseAllowed); err != nil {
			return fmt.Errorf("--allow-registry: %w", err)
		}
		if o.Helpers, err = parseAll(*helpers, registry.ParseHelper); err != nil {
			return fmt.Errorf("--registry-helper: %w", err)
		}
		if o.MaxLayerBytes, err = parseSize(*size); err != nil {
			return fmt.Errorf("--max-layer-size: %w", err)
		}
		if o.MaxLayerFiles <= 0 {
			return fmt.Errorf("--max-layer-files is %d, and must be positive", o.MaxLayerFiles)
		}
		return nil
	}
}
