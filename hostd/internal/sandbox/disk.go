package sandbox

import (
	"context"
	"strings"
	"syscall"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// SetDisk gives the manager the state of the host's disk, which admission goes by.
func (m *Manager) SetDisk(disk storageapi.Disk) { m.disk.Store(&disk) }

// admitDisk returns rpc.Busy while the host's disk is short of room. A resume is refused only once the disk is full.
func (m *Manager) admitDisk(req hostrpc.StartRequest) error {
	disk := m.disk.Load()
	if disk == nil || disk.Level < storageapi.DiskRefusing || req.Resume && disk.Level < storageapi.DiskFull {
		return nil
	}
	m.cfg.Logger.Info("refused a sandbox for lack of disk", "sandbox", req.Sandbox)
	return rpc.Errorf(rpc.Busy, "the host is short of disk: %d of %d MiB are available", disk.AvailableBytes>>20, disk.Bytes>>20)
}

// captureMakingRoom is vm.Capture. If that finds the disk full, it has room made for all of the guest's memory, and
// tries once more.
func (m *Manager) captureMakingRoom(ctx context.Context, vm *microvm.VM, id string, o microvm.CaptureOptions) error {
	committed := false
	if final := o.Final; final != nil {
		o.Final = func() error {
			committed = true
			return final()
		}
	}
	err := vm.Capture(ctx, id, o)
	// The error may have come through a VMM or the storage server, which keep only its text.
	if err == nil || committed || vm.Life().Err() != nil || !strings.Contains(strings.ToLower(err.Error()), syscall.ENOSPC.Error()) {
		return err
	}
	reserve := func(bytes int64) error {
		req := storageapi.ReserveRequest{Slot: storageapi.Slot{Name: vm.Slot()}, Bytes: bytes}
		_, err := storageapi.ReserveRoom.Call(ctx, m.cfg.Host.Storage, req)
		return err
	}
	if reserve(int64(vm.Meta.Machine.MemoryMiB)<<20) != nil {
		return err
	}
	defer func() { _ = reserve(0) }() // a reservation also ends by itself, and with its slot
	return vm.Capture(ctx, id, o)
}
