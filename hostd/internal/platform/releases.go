package platform

import (
	"cmp"
	"context"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/warren-vm/warren/hostd/internal/vmm"
	"github.com/warren-vm/warren/hostd/internal/vmm/firecracker"
	"github.com/warren-vm/warren/internal/assetdir"
	"github.com/warren-vm/warren/internal/hostrpc"
)

// OtherReleases returns a driver for each further release of Firecracker that setup has kept, so
// that an upgrade strands no capture. QEMU is the distribution's, and has only the one.
func OtherReleases(ctx context.Context, assetsDir string, own hostrpc.Class, logger *slog.Logger) map[hostrpc.Class]vmm.Driver {
	if own.VMM != "firecracker" {
		return nil
	}
	parent, err := filepath.Abs(filepath.Dir(assetdir.Firecracker(cmp.Or(assetsDir, assetdir.Default))))
	if err != nil {
		return nil
	}
	drivers := map[hostrpc.Class]vmm.Driver{}
	entries, _ := os.ReadDir(parent) // absent if the programs are on PATH
	for _, e := range entries {
		dir := filepath.Join(parent, e.Name())
		if d, err := firecracker.New(ctx, filepath.Join(dir, "firecracker"), filepath.Join(dir, "jailer")); err != nil {
			logger.Warn("cannot use a release of Firecracker", "dir", dir, "error", err)
		} else if d.Class() != own {
			drivers[d.Class()] = d
		}
	}
	return drivers
}
