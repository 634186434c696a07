package guestmem

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/consecutive"
)

// Sink takes the pages of a capture. Calls for different pages may overlap, and the last call for a page counts.
type Sink interface {
	// Write takes the content of the runs, one after the other.
	Write(runs []Run, data []byte) error
	// Zero says that the runs hold only zeros.
	Zero(runs []Run) error
}

const (
	// batchPages is the unit of work. Half or twice as much measures the same.
	batchPages = 256
	// A copy uses another core for each batchesPerCore, up to maxCores, beyond which the memory's bandwidth is the limit.
	batchesPerCore = 2
	maxCores       = 16
)

var (
	batchBuffers = sync.Pool{New: func() any { return new([batchPages * PageBytes]byte) }}
	zeroPage     [PageBytes]byte
)

// Copy gives out the pages, on several cores. It leaves out those for which skip, unless it is nil,
// returns true. If the guest runs meanwhile, a page can be torn.
func (m Memory) Copy(ctx context.Context, runs []Run, out Sink, skip func(page int, content []byte) bool) error {
	batches := split(runs)
	var taken atomic.Int64
	g, ctx := errgroup.WithContext(ctx)
	for range min(runtime.GOMAXPROCS(0), maxCores, (len(batches)+batchesPerCore-1)/batchesPerCore) {
		g.Go(func() error {
			buf := batchBuffers.Get().(*[batchPages * PageBytes]byte)
			defer batchBuffers.Put(buf)
			for i := taken.Add(1) - 1; i < int64(len(batches)) && ctx.Err() == nil; i = taken.Add(1) - 1 {
				if err := m.copyBatch(batches[i], buf[:], out, skip); err != nil {
					return err
				}
			}
			return context.Cause(ctx)
		})
	}
	return g.Wait()
}

// split cuts runs into batches of batchPages.
func split(runs []Run) (batches [][]Run) {
	pieces := make([]Run, 0, len(runs)+consecutive.Total(runs)/batchPages)
	start, room := 0, batchPages
	for _, run := range runs {
		for run.Count > 0 {
			n := min(run.Count, room)
			pieces = append(pieces, Run{First: run.First, Count: n})
			run = Run{First: run.First + n, Count: run.Count - n}
			if room -= n; room == 0 {
				batches, start, room = append(batches, pieces[start:]), len(pieces), batchPages
			}
		}
	}
	if start < len(pieces) {
		batches = append(batches, pieces[start:])
	}
	return batches
}

func (m Memory) copyBatch(batch []Run, buf []byte, out Sink, skip func(int, []byte) bool) error {
	buf = buf[:consecutive.Total(batch)*PageBytes]
	if err := m.read(batch, buf); err != nil {
		return fmt.Errorf("read the memory of process %d: %w", m.PID, err)
	}
	// The pages that are kept move to the front of buf.
	kept, zeros := make([]Run, 0, len(batch)), []Run(nil)
	from, to := 0, 0
	for _, run := range batch {
		for page := run.First; page < run.End(); page, from = page+1, from+PageBytes {
			switch content := buf[from:][:PageBytes]; {
			case skip != nil && skip(page, content):
			case bytes.Equal(content, zeroPage[:]):
				zeros = consecutive.Append(zeros, Run{First: page, Count: 1})
			default:
				if to != from {
					copy(buf[to:], content)
				}
				kept, to = consecutive.Append(kept, Run{First: page, Count: 1}), to+PageBytes
			}
		}
	}
	return errors.Join(out.Write(kept, buf[:to]), out.Zero(zeros))
}

func (m Memory) read(batch []Run, buf []byte) error {
	remote := make([]unix.RemoteIovec, 0, len(batch))
	for _, run := range batch {
		remote = m.addresses(remote, run)
	}
	n, err := unix.ProcessVMReadv(m.PID, []unix.Iovec{{Base: &buf[0], Len: uint64(len(buf))}}, remote, 0)
	if err == nil && n != len(buf) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// File is a Sink that puts each page at its own offset.
type File struct{ *os.File }

// Write implements Sink.
func (f File) Write(runs []Run, data []byte) error {
	for _, run := range runs {
		if _, err := f.WriteAt(data[:run.Count*PageBytes], int64(run.First)*PageBytes); err != nil {
			return err
		}
		data = data[run.Count*PageBytes:]
	}
	return nil
}

// Zero implements Sink. It writes the zeros, since a hole in a diff stands for a page that has not changed.
func (f File) Zero(runs []Run) error {
	for _, batch := range split(runs) {
		if err := f.Write(batch, make([]byte, consecutive.Total(batch)*PageBytes)); err != nil {
			return err
		}
	}
	return nil
}
