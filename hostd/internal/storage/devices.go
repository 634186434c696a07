package storage

import (
	"errors"
	"fmt"
	"log/slog"
	"math/bits"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/ublk"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// deviceMaker is the server's access to ublk.
type deviceMaker struct {
	block storageapi.Block
	log   *slog.Logger
	// owner marks this server's devices. It is the same across restarts, and unique to the data directory.
	owner uint64
}

// openDevices deletes the devices that an earlier server left. lock is the data directory's lock file.
func openDevices(cfg Config, lock *os.File) (*deviceMaker, error) {
	var st unix.Stat_t
	if err := unix.Fstat(int(lock.Fd()), &st); err != nil {
		return nil, err
	}
	m := &deviceMaker{block: cfg.Block, log: cfg.Logger, owner: bits.Reverse64(st.Dev) ^ st.Ino}
	if err := ublk.Sweep(m.owner); err != nil {
		m.log.Warn("Some devices of an earlier storage server remain", "error", err)
	}
	if m.block == storageapi.Ublk {
		if err := m.check(); err != nil {
			return nil, fmt.Errorf("--block ublk: %w", err)
		}
	}
	return m, nil
}

// check returns why there is no ublk. It makes a device, since a container may see the driver and
// not its devices.
func (m *deviceMaker) check() error {
	if m.block == storageapi.FUSE {
		return errUblkOff
	}
	if err := ublk.Check(); err != nil {
		return err
	}
	dev, err := m.make()
	if err != nil {
		return err
	}
	return dev.Close()
}

var errUblkOff = errors.New("the storage server was started with --block fuse")

func (m *deviceMaker) make() (*ublk.Device, error) {
	if m.block == storageapi.FUSE {
		return nil, errUblkOff
	}
	if err := ublk.HideFromUdev(); err != nil {
		return nil, fmt.Errorf("write the udev rule for ublk devices: %w", err)
	}
	return ublk.New(m.owner)
}

func (m *deviceMaker) describe() storageapi.BlockSupport {
	support := storageapi.BlockSupport{Block: m.block}
	if err := m.check(); err != nil {
		support.NoUblk = err.Error()
	}
	return support
}

// devices is the block devices of one slot.
type devices struct {
	maker    *deviceMaker
	optional bool           // a drive that gets no device is a file
	all      []*ublk.Device // empty if the drives are files; the first is made with the slot
	writable []int          // drives
}

// forSlot makes the device of a slot's root drive, so that Attach has only to start it.
func (m *deviceMaker) forSlot(block storageapi.Block) (*devices, error) {
	d := &devices{maker: m, optional: block == storageapi.Auto}
	if block == "" || block == storageapi.FUSE {
		return d, nil
	}
	if err := new(storageapi.Block).Set(string(block)); err != nil {
		return nil, rpc.Errorf(rpc.Invalid, "the front end is %.80q: %v", block, err)
	}
	_, err := d.add()
	return d, err
}

// add makes a device. It returns nil and no error if that fails and the drive can be a file instead.
func (d *devices) add() (*ublk.Device, error) {
	dev, err := d.maker.make()
	if err == nil {
		d.all = append(d.all, dev)
	} else if d.optional {
		d.maker.log.Warn("A drive is served over FUSE instead of ublk", "error", err)
		return nil, nil
	}
	return dev, err
}

func (d *devices) close() {
	var closing sync.WaitGroup // each waits for the kernel's grace periods
	for _, dev := range d.all {
		closing.Go(func() {
			if err := dev.Close(); err != nil {
				d.maker.log.Warn("A device remains until the storage server restarts", "error", err)
			}
		})
	}
	closing.Wait()
}

// addDrive gives the slot its next drive. An unused spare drive is never read, so it gets no device.
func (s *slot) addDrive(d drive) (err error) {
	index := len(s.drives)
	name := storageapi.DriveFile(index)
	s.drives = append(s.drives, d)
	var dev *ublk.Device
	switch {
	case len(s.devices.all) == 0:
	case index == 0:
		dev = s.devices.all[0]
	case d.Size() > layer.BlockBytes:
		if dev, err = s.devices.add(); err != nil {
			return err
		}
	}
	switch {
	case dev != nil:
		if !d.readOnly {
			s.devices.writable = append(s.devices.writable, index)
		}
		return s.dir.AddDevice(name, d.File, d.readOnly, dev)
	case d.readOnly:
		s.dir.AddReadOnly(name, d.File, d.Size())
	default:
		s.dir.AddDrive(name, d.File)
	}
	return nil
}
