// Package uring is the little of io_uring that Warren needs: one ring, used by one goroutine.
package uring

import (
	"errors"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The operations.
const (
	OpPoll    = 6
	OpRead    = 22
	OpWrite   = 23
	OpCommand = 46
)

const (
	setupCooperative = 1 << 8 // completions wait for the thread's next system call
	setupWideEntries = 1 << 10
	enterGetEvents   = 1
	entriesOffset    = 0x1000_0000
)

// Entry is a submission, in the form of 128 bytes.
type Entry struct {
	Op uint8
	_  [3]byte
	FD int32
	// Offset is the command's number for OpCommand.
	Offset  uint64
	Address uint64
	Length  uint32
	// Flags is the events for OpPoll.
	Flags uint32
	// Tag comes back in the completion.
	Tag     uint64
	_       uint64
	Command [10]uint64
}

// Completion is the outcome of an Entry. A negative Result is an errno.
type Completion struct {
	Tag    uint64
	Result int32
	_      uint32
}

// Err returns the completion's error, if it is one.
func (c Completion) Err() error {
	if c.Result < 0 {
		return unix.Errno(-c.Result)
	}
	return nil
}

// parameters is struct io_uring_params.
type parameters struct {
	submissions, completions, flags uint32
	_                               [7]uint32
	sq                              struct {
		head, tail uint32
		_          [4]uint32
		array      uint32
		_          [3]uint32
	}
	cq struct {
		head, tail uint32
		_          [3]uint32
		array      uint32
		_          [4]uint32
	}
}

// Ring is a queue of submissions and one of completions.
type Ring struct {
	// Raw hides waits from Go's scheduler, which otherwise wakes every 20 µs to watch them. It is for
	// a program that does nothing else, since a wait then holds up the garbage collector.
	Raw bool

	fd                             int
	mappings                       [][]byte
	sqHead, sqTail, cqHead, cqTail *atomic.Uint32
	entries                        []Entry
	completions                    []Completion
}

// New returns a ring for at most size operations at once. It needs Linux 5.19.
func New(size int) (*Ring, error) {
	p := parameters{flags: setupCooperative | setupWideEntries}
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, uintptr(size), uintptr(unsafe.Pointer(&p)), 0)
	if errno != 0 {
		return nil, os.NewSyscallError("io_uring_setup", errno)
	}
	r := &Ring{fd: int(fd)}
	for _, part := range [][2]uint32{
		{0, max(p.sq.array+4*p.submissions, p.cq.array+uint32(unsafe.Sizeof(Completion{}))*p.completions)},
		{entriesOffset, uint32(unsafe.Sizeof(Entry{})) * p.submissions},
	} {
		m, err := unix.Mmap(r.fd, int64(part[0]), int(part[1]), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
		if err != nil {
			r.Close()
			return nil, os.NewSyscallError("mmap", err)
		}
		r.mappings = append(r.mappings, m)
	}
	at := func(offset uint32) unsafe.Pointer { return unsafe.Pointer(&r.mappings[0][offset]) }
	r.sqHead, r.sqTail = (*atomic.Uint32)(at(p.sq.head)), (*atomic.Uint32)(at(p.sq.tail))
	r.cqHead, r.cqTail = (*atomic.Uint32)(at(p.cq.head)), (*atomic.Uint32)(at(p.cq.tail))
	r.completions = unsafe.Slice((*Completion)(at(p.cq.array)), p.completions)
	r.entries = unsafe.Slice((*Entry)(unsafe.Pointer(&r.mappings[1][0])), p.submissions)
	order := unsafe.Slice((*uint32)(at(p.sq.array)), p.submissions)
	for i := range order {
		order[i] = uint32(i)
	}
	return r, nil
}

// Push queues an entry. Memory that it names must stay in place until its completion.
func (r *Ring) Push(e Entry) {
	tail := r.sqTail.Load()
	r.entries[tail&uint32(len(r.entries)-1)] = e
	r.sqTail.Store(tail + 1)
}

// Submit hands the queued entries to the kernel.
func (r *Ring) Submit() error { return r.enter(0) }

// Next returns a completion. If none is ready, it submits the queued entries and waits for one.
func (r *Ring) Next() (Completion, error) {
	head := r.cqHead.Load()
	for head == r.cqTail.Load() {
		if err := r.enter(1); err != nil {
			return Completion{}, err
		}
	}
	c := r.completions[head&uint32(len(r.completions)-1)]
	r.cqHead.Store(head + 1)
	return c, nil
}

func (r *Ring) enter(await uintptr) error {
	call := unix.Syscall6
	if r.Raw {
		call = unix.RawSyscall6
	}
	for {
		queued := r.sqTail.Load() - r.sqHead.Load()
		_, _, errno := call(unix.SYS_IO_URING_ENTER, uintptr(r.fd), uintptr(queued), await, enterGetEvents, 0, 0)
		if errno == 0 {
			return nil
		} else if !errors.Is(errno, unix.EINTR) {
			return os.NewSyscallError("io_uring_enter", errno)
		}
	}
}

// Close has the kernel cancel what is in flight, in the background.
func (r *Ring) Close() {
	for _, m := range r.mappings {
		_ = unix.Munmap(m)
	}
	_ = unix.Close(r.fd)
}
