package imagetest

import (
	"cmp"
	_ "embed"
	"fmt"
	"os"

	"github.com/warren-vm/warren/internal/machine/assetdir"
)

//go:embed docker-packages.txt
var dockerPackages []byte

// DockerLayers returns the base image, and a layer with Debian's systemd and dockerd. It needs root.
func DockerLayers() ([]Layer, error) {
	debian := assetdir.DebianIn(cmp.Or(os.Getenv("WARREN_ASSETS_DIR"), assetdir.Default))
	packages, err := os.ReadFile(debian.Layer(dockerPackages))
	if err != nil {
		return nil, fmt.Errorf("%w: run `sudo scripts/deps.sh examples`", err)
	}
	base, err := TarOfDisk(debian.BaseImage())
	if err != nil {
		return nil, err
	}
	return []Layer{Plain(base), Plain(packages)}, nil
}
