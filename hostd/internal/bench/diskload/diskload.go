// Package diskload times direct reads and writes of a file or a block device.
//
// It works on four areas of one size. The first holds incompressible data and is read. The others
// start as zeros, and no block of them is written twice.
package diskload

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/linux/uring"
)

// Areas is the number of areas.
const Areas = 4

const (
	randomBytes     = 4 << 10
	sequentialBytes = 1 << 20
	stripeBytes     = 64 << 10
	deep            = 16
	randomRequests  = 1024
)

// Target is where the areas lie.
type Target struct {
	Path string
	// AreaBytes is a multiple of 4 MiB.
	Offset, AreaBytes int64
	// Threads keeps requests in flight as a VMM does, with a thread for each, instead of with io_uring.
	Threads bool
}

// with calls f with the open target, and with page-aligned random bytes.
func (t Target) with(bufferBytes int, f func(fd int, buffer []byte) error) error {
	file, err := os.OpenFile(t.Path, os.O_RDWR|unix.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	buffer, err := unix.Mmap(-1, 0, bufferBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	scramble(buffer)
	if err := errors.Join(f(int(file.Fd()), buffer), unix.Munmap(buffer)); err != nil {
		return fmt.Errorf("%s: %w", t.Path, err)
	}
	return nil
}

func scramble(p []byte) {
	random := rand.NewPCG(rand.Uint64(), rand.Uint64())
	for i := 0; i < len(p); i += 8 {
		binary.LittleEndian.PutUint64(p[i:], random.Uint64())
	}
}

// WriteLayer writes one layer's share of the first area, whose stripes of 64 KiB go to the layers in turn.
func (t Target) WriteLayer(layer, layers int) error {
	return t.with(stripeBytes, func(fd int, buffer []byte) error {
		for at := int64(layer) * stripeBytes; at < t.AreaBytes; at += int64(layers) * stripeBytes {
			scramble(buffer)
			if err := (job{fd: fd, write: true, bytes: stripeBytes, buffer: buffer}).do(0, t.Offset+at); err != nil {
				return err
			}
		}
		return nil
	})
}

// Measure returns the time per request of each case, by names such as random_read_16. A sequential
// case passes over an area in requests of 1 MiB, and a random one makes 1,024 of 4 KiB, or fewer
// in a small area. Each follows a short warm-up in the first area.
func (t Target) Measure() (map[string]time.Duration, error) {
	times := map[string]time.Duration{}
	shuffled := rand.New(rand.NewPCG(1, 2)).Perm(int(t.AreaBytes / randomBytes))
	count := min(len(shuffled)/4, randomRequests)
	inOrder := make([]int, t.AreaBytes/sequentialBytes)
	for i := range inOrder {
		inOrder[i] = i
	}
	return times, t.with(deep*sequentialBytes, func(fd int, buffer []byte) error {
		for _, action := range []string{"read", "write"} {
			for _, c := range []struct {
				pattern            string
				bytes, depth, area int
				units              []int
			}{
				{"sequential", sequentialBytes, 1, 1, inOrder},
				{"sequential", sequentialBytes, deep, 2, inOrder},
				{"random", randomBytes, 1, 3, shuffled[:count]},
				{"random", randomBytes, deep, 3, shuffled[count : 2*count]},
			} {
				j := job{fd: fd, write: action == "write", bytes: c.bytes, depth: c.depth, buffer: buffer, start: t.Offset, units: c.units[:len(c.units)/4]}
				if _, err := j.time(t.Threads); err != nil {
					return err
				}
				if j.units = c.units; j.write {
					j.start += int64(c.area) * t.AreaBytes
				}
				elapsed, err := j.time(t.Threads)
				if err != nil {
					return err
				}
				times[fmt.Sprintf("%s_%s_%d", c.pattern, action, c.depth)] = elapsed / time.Duration(len(c.units))
			}
		}
		return nil
	})
}

// job is a list of requests of one size, each at start plus so many units of that size.
type job struct {
	fd           int
	write        bool
	bytes, depth int
	buffer       []byte
	start        int64
	units        []int
}

func (j job) offset(request int) int64 { return j.start + int64(j.units[request])*int64(j.bytes) }

// lane returns the buffer of one of the requests in flight.
func (j job) lane(i int) []byte { return j.buffer[i*j.bytes:][:j.bytes] }

func (j job) check(n int, err error) error {
	if err == nil && n != j.bytes {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (j job) do(lane int, offset int64) error {
	if j.write {
		return j.check(unix.Pwrite(j.fd, j.lane(lane), offset))
	}
	return j.check(unix.Pread(j.fd, j.lane(lane), offset))
}

func (j job) time(threads bool) (time.Duration, error) {
	if !threads {
		return j.timeOnRing()
	}
	var next atomic.Int64
	var lanes sync.WaitGroup
	errs := make([]error, j.depth)
	began := time.Now()
	for lane := range j.depth {
		lanes.Go(func() {
			for i := int(next.Add(1)); i <= len(j.units) && errs[lane] == nil; i = int(next.Add(1)) {
				errs[lane] = j.do(lane, j.offset(i-1))
			}
		})
	}
	lanes.Wait()
	return time.Since(began), errors.Join(errs...)
}

func (j job) timeOnRing() (time.Duration, error) {
	ring, err := uring.New(j.depth)
	if err != nil {
		return 0, err
	}
	defer ring.Close()
	ring.Raw = true // in an emulated guest the scheduler's timers would cost more than the requests
	e, sent := uring.Entry{Op: uring.OpRead, FD: int32(j.fd), Length: uint32(j.bytes)}, 0
	if j.write {
		e.Op = uring.OpWrite
	}
	send := func(lane int) {
		if sent < len(j.units) {
			e.Tag, e.Offset, e.Address = uint64(lane), uint64(j.offset(sent)), uint64(uintptr(unsafe.Pointer(&j.lane(lane)[0])))
			ring.Push(e)
			sent++
		}
	}
	began := time.Now()
	for lane := range j.depth {
		send(lane)
	}
	for range j.units {
		c, err := ring.Next()
		if err == nil {
			err = j.check(int(c.Result), c.Err())
		}
		if err != nil {
			return 0, err
		}
		send(int(c.Tag))
	}
	return time.Since(began), nil
}
