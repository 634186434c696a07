package vmmbench

import (
	"context"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/tinyguest"
)

// serialDriver gives each VM of a driver a pipe to its guest's serial port, and changes nothing else.
type serialDriver struct {
	vmm.Driver
	ports sync.Map // from a slot's name to its port, until that is taken
}

type port struct {
	input *os.File
	vm    vmm.VM
	dir   string
}

func (d *serialDriver) Open(ctx context.Context, jail vmm.Jail) (vm vmm.VM, err error) {
	p := port{dir: jail.Dir}
	if jail.Input, p.input, err = os.Pipe(); err != nil {
		return nil, err
	}
	defer jail.Input.Close()
	if p.vm, err = d.Driver.Open(ctx, jail); err != nil {
		_ = p.input.Close() // nothing was written
		return nil, err
	}
	d.ports.Store(filepath.Base(jail.Dir), p)
	return p.vm, nil
}

// guest is a tiny guest that runs.
type guest struct {
	tinyguest.Guest
	port port
}

// connect returns the guest in a slot, which is a restore of from, or has been booted if that is zero.
func (d *serialDriver) connect(slot string, from tinyguest.Guest) *guest {
	stored, _ := d.ports.LoadAndDelete(slot)
	g := &guest{Guest: from, port: stored.(port)}
	g.Input, g.Console = g.port.input, g.port.vm.Process().Console
	return g
}

// freeze keeps the guest, which never sleeps, from using a core until thaw is called.
func (g *guest) freeze() (thaw func()) {
	// If the VMM has gone, the next command says so.
	_ = vmm.Signal(g.port.dir, unix.SIGSTOP)
	return func() { _ = vmm.Signal(g.port.dir, unix.SIGCONT) }
}
