package platform

import (
	"cmp"
	"context"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/firecracker"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/machine/assetdir"
)

// OtherReleases returns a driver for each further class that the host restores, so that an upgrade
// strands no capture. Each release of Firecracker that setup has kept is a class. Each also has a
// second name, from the processor's model, which captures of Warren's first release carry. QEMU is
// the distribution's, and has only the one class.
func OtherReleases(ctx context.Context, assetsDir string, own vmm.Driver, logger *slog.Logger) map[hostrpc.Class]vmm.Driver {
	running, ok := own.(*firecracker.Driver)
	if !ok {
		return nil
	}
	assetsDir = cmp.Or(assetsDir, assetdir.Default)
	parent, err := filepath.Abs(filepath.Dir(assetdir.Firecracker(assetsDir)))
	if err != nil {
		return nil
	}
	drivers := map[hostrpc.Class]vmm.Driver{}
	add := func(executable, jailer string) {
		d, err := running.OrNew(ctx, executable, jailer)
		var model string
		if err == nil {
			model, err = vmm.CPUModel()
		}
		if err != nil {
			logger.Warn("cannot use a release of Firecracker", "path", executable, "error", err)
			return
		}
		byModel := d.Class()
		byModel.CPU = model
		drivers[d.Class()], drivers[byModel] = d, d
	}
	entries, _ := os.ReadDir(parent) // absent if the programs are on PATH
	for _, e := range entries {
		add(filepath.Join(parent, e.Name(), "firecracker"), filepath.Join(parent, e.Name(), "jailer"))
	}
	if executable, jailer, err := assetdir.FindPinnedFirecracker(assetsDir); err == nil {
		add(executable, jailer) // they may be on PATH
	}
	delete(drivers, own.Class())
	return drivers
}
