package ublk

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/linux/uring"
)

const (
	commandFetch          = 0xc010_7520
	commandCommitAndFetch = 0xc010_7521

	opRead, opWrite, opDiscard, opWriteZeroes = 0, 1, 3, 5

	// A request's data is in the character device, at dataOffset plus its tag shifted by tagShift.
	dataOffset = 0x8000_0000
	tagShift   = 25

	wakeTag = depth
)

// descriptor is struct ublksrv_io_desc.
type descriptor struct {
	op, sectors uint32
	sector, _   uint64
}

type buffer = [maxRequestBytes]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// queue takes a device's requests. The kernel accepts their results only from the thread that
// fetched them, so those that had to wait come back through finished and wake.
type queue struct {
	handler  atomic.Pointer[Handler]
	stopping atomic.Bool

	device, wake int
	descriptors  []descriptor
	ring         *uring.Ring

	waiting  sync.WaitGroup
	finished chan uring.Completion
	quit     atomic.Bool
	done     chan struct{}
}

func openQueue(path string) (*queue, error) {
	q := &queue{finished: make(chan uring.Completion, depth), done: make(chan struct{})}
	var err error
	if q.wake, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	ready := make(chan error, 2)
	go func() {
		defer close(q.done)
		runtime.LockOSThread() // for good, so that the thread ends with the device
		err := q.run(path, ready)
		ready <- err
		if h := q.handler.Load(); h != nil && !q.stopping.Load() {
			(*h).Lost(err)
		}
	}()
	if err := <-ready; err != nil {
		q.close()
		return nil, err
	}
	return q, nil
}

func (q *queue) close() {
	q.quit.Store(true)
	q.signal()
	<-q.done
	_ = unix.Close(q.wake)
}

func (q *queue) signal() { _, _ = unix.Write(q.wake, []byte{1, 7: 0}) }

func (q *queue) run(path string, ready chan<- error) (err error) {
	if q.device, err = unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0); err != nil {
		return fmt.Errorf("open %s, which needs the machine's own /dev: %w", path, err)
	}
	defer unix.Close(q.device)
	mapping, err := unix.Mmap(q.device, 0, depth*int(unsafe.Sizeof(descriptor{})), unix.PROT_READ, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	defer func() { _ = unix.Munmap(mapping) }()
	q.descriptors = unsafe.Slice((*descriptor)(unsafe.Pointer(&mapping[0])), depth)
	if q.ring, err = uring.New(depth + 1); err != nil {
		return err
	}
	defer q.ring.Close()
	for tag := range uint64(depth) {
		q.push(commandFetch, tag, 0)
	}
	q.listen()
	// The kernel reads a new device's partition table, which is a guest's to write, unless the
	// thread that fetches is unprivileged.
	if err := withoutAdmin(q.ring.Submit); err != nil {
		return err
	}
	ready <- nil
	defer q.waiting.Wait()
	for !q.quit.Load() {
		if err := q.step(); err != nil {
			return err
		}
	}
	return nil
}

// withoutAdmin calls f while the calling thread lacks CAP_SYS_ADMIN.
func withoutAdmin(f func() error) error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var all [2]unix.CapUserData
	if err := unix.Capget(&header, &all[0]); err != nil {
		return os.NewSyscallError("capget", err)
	}
	fewer := all
	fewer[0].Effective &^= 1 << unix.CAP_SYS_ADMIN
	if err := unix.Capset(&header, &fewer[0]); err != nil {
		return os.NewSyscallError("capset", err)
	}
	return errors.Join(f(), os.NewSyscallError("capset", unix.Capset(&header, &all[0])))
}

func (q *queue) push(command, tag uint64, result int32) {
	q.ring.Push(uring.Entry{
		Op: uring.OpCommand, FD: int32(q.device), Offset: command, Tag: tag,
		Command: [10]uint64{tag<<16 | uint64(uint32(result))<<32},
	})
}

func (q *queue) listen() {
	q.ring.Push(uring.Entry{Op: uring.OpPoll, FD: int32(q.wake), Flags: unix.POLLIN, Tag: wakeTag})
}

// step waits for one event, and deals with it.
func (q *queue) step() error {
	c, err := q.ring.Next()
	switch {
	case err != nil:
		return err
	case c.Result < 0:
		return fmt.Errorf("the kernel took the device away: %w", c.Err())
	case c.Tag != wakeTag:
		q.serve(c.Tag)
		return nil
	}
	var count [8]byte
	_, _ = unix.Read(q.wake, count[:])
	for len(q.finished) > 0 {
		c := <-q.finished
		q.push(commandCommitAndFetch, c.Tag, c.Result)
	}
	q.listen()
	return nil
}

func (q *queue) serve(tag uint64) {
	d, h := q.descriptors[tag], *q.handler.Load()
	r := Request{Offset: int64(d.sector) << sectorShift, Bytes: int64(d.sectors) << sectorShift}
	buf := buffers.Get().(*buffer)
	var err error
	switch uint8(d.op) {
	case opRead:
		r.Op, r.Data = Read, buf[:r.Bytes]
	case opWrite:
		r.Op, r.Data = Write, buf[:r.Bytes]
		err = q.move(unix.Pread, tag, r.Data)
	case opDiscard, opWriteZeroes:
		r.Op = Zero
	default:
		err = errors.ErrUnsupported
	}
	if err == nil && !h.Try(r) {
		q.serveSlowly(h, tag, r, buf)
		return
	}
	q.push(commandCommitAndFetch, tag, q.finish(tag, r, buf, err))
}

func (q *queue) serveSlowly(h Handler, tag uint64, r Request, buf *buffer) {
	q.waiting.Go(func() {
		q.finished <- uring.Completion{Tag: tag, Result: q.finish(tag, r, buf, h.Do(r))}
		q.signal()
	})
}

// finish delivers what was read, frees the buffer, and returns the result for the kernel.
func (q *queue) finish(tag uint64, r Request, buf *buffer, err error) int32 {
	if err == nil && r.Op == Read {
		err = q.move(unix.Pwrite, tag, r.Data)
	}
	buffers.Put(buf)
	if err != nil {
		return -int32(unix.EIO)
	}
	return int32(len(r.Data))
}

// move copies a request's data from or to the kernel. A failure is the device's, since the handler
// would not know that a write is missing.
func (q *queue) move(call func(int, []byte, int64) (int, error), tag uint64, data []byte) error {
	n, err := call(q.device, data, int64(dataOffset+tag<<tagShift))
	if err == nil && n < len(data) {
		err = io.ErrUnexpectedEOF
	}
	if err != nil && !q.stopping.Load() {
		(*q.handler.Load()).Lost(fmt.Errorf("copy a request's data: %w", err))
	}
	return err
}
