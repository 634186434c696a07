package ublk

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// depth is more than a VMM has in flight. Linux 6.12 notices at once that a server has died
	// only if some tag is idle.
	depth           = 128
	maxRequestBytes = 1 << 20
	maxZeroBytes    = 1 << 30
	sectorShift     = 9
	blockShift      = 12

	// flagUserCopy makes the server move a request's data itself, so an idle device has no buffers.
	flagUserCopy      = 1 << 7
	attributeReadOnly = 1
	paramsBasic       = 1
	paramsDiscard     = 2
)

// Op is a kind of request.
type Op uint8

// The kinds. A device has no write cache, so it gets no flushes, and a discard is a Zero.
const (
	Read Op = iota
	Write
	Zero
)

// Request is whole sectors of 512 bytes, within the device.
type Request struct {
	Op            Op
	Offset, Bytes int64
	// Data is nil for Zero.
	Data []byte
}

// Handler is the content of a device.
type Handler interface {
	// Try does a request if that needs no waiting, and reports whether it succeeded.
	Try(Request) bool
	// Do is called, on a goroutine of its own, after Try has failed.
	Do(Request) error
	// Lost says that the device has stopped working before its Close.
	Lost(error)
}

// Device is a block device with one queue and one thread.
type Device struct {
	id    uint32
	queue *queue
}

// New does all that can be done before a device's size and content are known. Sweep finds the
// device by its owner.
func New(owner uint64) (*Device, error) {
	d := &Device{}
	var err error = unix.EEXIST
	for try := 0; try < 100 && errors.Is(err, unix.EEXIST); try++ {
		d.id = firstID + rand.Uint32N(countIDs)
		err = control(commandAdd, d.id, &info{queues: 1, depth: depth, maxBytes: maxRequestBytes, id: d.id, flags: flagUserCopy, owner: owner}, 0)
	}
	if errors.Is(err, unix.EACCES) {
		return nil, fmt.Errorf("add a ublk device: %w; raise /sys/module/ublk_drv/parameters/ublks_max", err)
	} else if err != nil {
		return nil, fmt.Errorf("add a ublk device: %w", err)
	}
	if d.queue, err = openQueue(fmt.Sprintf("/dev/ublkc%d", d.id)); err != nil {
		return nil, errors.Join(fmt.Errorf("serve ublk device %d: %w", d.id, err), order(commandDelete, d.id, 0))
	}
	return d, nil
}

// Start makes the block device appear, and returns its number. It is called at most once.
func (d *Device) Start(h Handler, bytes int64, readOnly bool) (number uint64, err error) {
	d.queue.handler.Store(&h)
	p := &params{
		length: uint32(unsafe.Sizeof(params{})), types: paramsBasic | paramsDiscard,
		logicalShift: sectorShift, physicalShift: blockShift, optimalShift: blockShift, minimumShift: blockShift,
		maxSectors: maxRequestBytes >> sectorShift, sectors: uint64(bytes >> sectorShift),
		discardGranularity: 1 << blockShift, maxDiscardSegments: 1,
		maxDiscardSectors: maxZeroBytes >> sectorShift, maxZeroSectors: maxZeroBytes >> sectorShift,
	}
	if readOnly {
		p.attributes = attributeReadOnly
	}
	if err = control(commandSetParams, d.id, p, 0); err == nil {
		err = order(commandStart, d.id, uint64(os.Getpid()))
	}
	if err == nil {
		err = control(commandGetParams, d.id, p, 0)
	}
	if err != nil {
		return 0, fmt.Errorf("start ublk device %d: %w", d.id, err)
	}
	return unix.Mkdev(p.major, p.minor), nil
}

// Close removes the device, also from those who have it open. It waits for the requests in
// progress, so the handler must have stopped waiting.
func (d *Device) Close() error {
	d.queue.stopping.Store(true)
	err := order(commandStop, d.id, 0)
	d.queue.close()
	if err = errors.Join(err, order(commandDelete, d.id, 0)); err != nil {
		return fmt.Errorf("remove ublk device %d: %w", d.id, err)
	}
	return nil
}
