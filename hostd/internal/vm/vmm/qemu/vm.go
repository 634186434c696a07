package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/guestmem"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/trace"
	"github.com/warren-vm/warren/internal/unixsocket"
)

const socketFile = "qmp.sock"

type vm struct {
	driver  *Driver
	jail    vmm.Jail
	process *vmm.Process
	qmp     *monitor
	saved   digests
}

func (v *vm) launch(ctx context.Context, m hostrpc.Machine, args ...string) error {
	// QEMU inherits its socket, so that no dial can come too early.
	listener, err := unixsocket.Listen(filepath.Join(v.jail.Dir, socketFile))
	if err != nil {
		return err
	}
	socket, err := listener.File()
	if err := errors.Join(err, listener.Close()); err != nil {
		return err
	}
	v.process, err = vmm.Launch(v.jail, vmm.Command{
		Path:   v.driver.path,
		Args:   append(v.driver.machineArgs(v.jail, m), args...),
		Dir:    v.jail.FilesDir,
		Files:  []*os.File{socket},
		Before: refuseHugePages,
	})
	socket.Close() // or a dial would wait for a QEMU that has exited
	if err != nil {
		return err
	}
	return v.connect(ctx)
}

func (v *vm) connect(ctx context.Context) error {
	conn, err := unixsocket.Dial(ctx, filepath.Join(v.jail.Dir, socketFile))
	if err != nil {
		return v.process.Explain(ctx, err)
	}
	v.qmp = newMonitor(conn, v.process)
	if err := v.qmp.handshake(ctx); err != nil {
		v.qmp.close()
		return err
	}
	return nil
}

func (v *vm) Boot(ctx context.Context, m hostrpc.Machine, k vmm.Kernel) error {
	return v.launch(ctx, m, "-kernel", k.Image, "-initrd", k.Initramfs, "-append", v.driver.kernelArgs)
}

// Prepare launches QEMU with no kernel, which would only be loaded over the restored memory.
func (v *vm) Prepare(ctx context.Context, m hostrpc.Machine) error {
	if err := v.launch(ctx, m, "-incoming", "defer"); err != nil {
		return err
	}
	state, err := os.Open(filepath.Join(v.jail.FilesDir, storageapi.StateFile))
	if err != nil {
		return err
	}
	defer state.Close()
	return v.qmp.run(ctx, "getfd", map[string]any{"fdname": "state"}, state)
}

func (v *vm) Restore(ctx context.Context) error {
	if err := v.qmp.run(ctx, "migrate-incoming", map[string]any{"uri": "fd:state"}, nil); err != nil {
		return err
	}
	return v.qmp.waitResumed(ctx)
}

func (v *vm) Pause(ctx context.Context) error { return v.qmp.run(ctx, "stop", nil, nil) }

func (v *vm) Resume(ctx context.Context) error {
	if v.qmp == nil { // adopted
		if err := v.connect(ctx); err != nil {
			return err
		}
	}
	return v.qmp.run(ctx, "cont", nil, nil)
}

// Capture saves device state with the one command that leaves memory out. A migration would skip
// memory only if its mapping were shared, and a restored guest's is private.
func (v *vm) Capture(ctx context.Context, full bool, out guestmem.Sink) error {
	args := map[string]any{"filename": "/" + storageapi.StateOutFile, "live": false}
	if err := v.qmp.run(ctx, "xen-save-devices-state", args, nil); err != nil {
		return err
	}
	trace.Mark(ctx, "device_state")
	memory, err := guestmem.FindWhole(v.process.PID, filepath.Join(v.jail.FilesDir, storageapi.MemoryFile))
	if err != nil {
		return fmt.Errorf("find the guest's memory: %w", err)
	}
	if full {
		v.saved = nil
	}
	if err := v.saved.copyChanged(ctx, memory, out, v.driver.SaveUnchanged); err != nil {
		return fmt.Errorf("save the guest's memory: %w", err)
	}
	return nil
}

func (v *vm) Process() *vmm.Process { return v.process }

func (v *vm) Close() {
	if v.qmp != nil {
		v.qmp.close()
	}
	if v.process != nil {
		v.process.Close()
	}
}
