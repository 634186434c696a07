package storage

import (
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestComposedDrivesOutliveTheirSourcesAndKeepTheirMode(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	root, data := h.importDisk(noise(1, mib)), h.importDisk(noise(2, mib))
	composed := &snapshot{id: newID(), disk: root.disk}
	req := storageapi.ComposeRequest{Capture: composed.id, From: root.id, Drives: []storageapi.DriveSource{{Capture: data.id}}}
	fails(h, storageapi.Compose, req, rpc.Invalid, "spare")
	req.Drives = []storageapi.DriveSource{{Index: 1, Capture: data.id, ReadOnly: true}, {Index: 3, Capture: data.id}}
	call(h, storageapi.Compose, req)

	v := h.attach(composed, storageapi.AttachRequest{})
	ensure.Value(v.open("disk3", os.O_WRONLY).WriteAt([]byte("changed"), 0))
	next := &snapshot{id: newID(), disk: root.disk}
	call(h, storageapi.BeginCapture, storageapi.BeginCaptureRequest{Slot: v.slot, DiskOnly: true})
	call(h, storageapi.Seal, v.slot)
	ensure.NoError(t, v.commit(next))
	h.waitDurable(next)
	call(h, storageapi.RemoveSlot, v.slot)
	h.forgetAll()
	h.collect(next)

	other := startHost(t, sharing(h))
	v = other.attach(next, storageapi.AttachRequest{})
	ensure.NoError(t, differ(ensure.Value(io.ReadAll(v.open("disk1", os.O_RDONLY))), data.disk))
	ensure.NoError(t, differ(ensure.Value(io.ReadAll(v.open("disk3", os.O_RDWR))), append([]byte("changed"), data.disk[7:]...)))
	_, err := os.OpenFile(filepath.Join(other.dir, storageapi.MountName, v.slot.Name, "disk1"), os.O_WRONLY, 0)
	ensure.Error(t, err, fs.ErrPermission, "disk1")
	if fault := other.status().Slots[0].Fault; fault != "" {
		t.Errorf("the refusal became a fault: %s", fault)
	}
}
