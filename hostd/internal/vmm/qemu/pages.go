package qemu

import (
	"context"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"sync"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/internal/consecutive"
)

const (
	pageSize = 4096
	// A stripe is the unit of work, and of the tracker's memory.
	stripePages = 256
	stripeSize  = stripePages * pageSize
)

// digest identifies a page's content.
type digest = xxh3.Uint128

// pageTracker finds the pages that changed since the last capture.
//
// A page that the guest has written since its start is a private copy, in memory or in swap. The
// tracker remembers what each such page held when it was last saved. A page that the guest has
// given to the balloon is private no more and is left out: its content does not matter.
type pageTracker struct {
	saved []*[stripePages]digest // by stripe; nil until the stripe has a private page

	saveUnchanged bool
}

// forget makes the next capture save every private page.
func (t *pageTracker) forget() { t.saved = nil }

var stripeBuffers = sync.Pool{New: func() any { return new([stripeSize]byte) }}

// writeChanged writes each changed page to out, at its offset in the mapping. With onlyNew it leaves
// out those that were saved before, which saves reading them.
//
// The guest may be running. A digest is of what was written, so a later call mends a torn page.
func (t *pageTracker) writeChanged(ctx context.Context, m mapping, out io.WriterAt, onlyNew bool) error {
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", m.pid))
	if err != nil {
		return err
	}
	defer pagemap.Close()
	stripes := int64(m.size / stripeSize) // memory comes in whole MiB
	if t.saved == nil {
		t.saved = make([]*[stripePages]digest, stripes)
	}
	var mu sync.Mutex
	last := int64(-1)
	next := func() int64 {
		mu.Lock()
		defer mu.Unlock()
		if last < stripes {
			last = skipShared(m, pagemap, last+1)
		}
		return last
	}
	g, ctx := errgroup.WithContext(ctx)
	for range min(runtime.GOMAXPROCS(0), 4) {
		g.Go(func() error {
			buf := stripeBuffers.Get().(*[stripeSize]byte)
			defer stripeBuffers.Put(buf)
			for i := next(); i < stripes && ctx.Err() == nil; i = next() {
				pages, err := privatePages(m, pagemap, i)
				if saved := t.saved[i]; onlyNew && saved != nil {
					pages = slices.DeleteFunc(pages, func(page int) bool { return saved[page] != digest{} })
				}
				if err == nil {
					err = readPages(m, i, pages, buf)
				}
				if err != nil {
					return err
				}
				for first, n := range consecutive.Runs(t.changed(i, pages, buf)) {
					if _, err := out.WriteAt(buf[first*pageSize:][:n*pageSize], i*stripeSize+int64(first*pageSize)); err != nil {
						return err
					}
				}
			}
			return context.Cause(ctx)
		})
	}
	return g.Wait()
}

// changed returns those of a stripe's pages that differ from when they were last saved, and notes
// that they are being saved.
func (t *pageTracker) changed(stripe int64, pages []int, buf *[stripeSize]byte) []int {
	if len(pages) == 0 || t.saveUnchanged {
		return pages
	}
	if t.saved[stripe] == nil {
		t.saved[stripe] = new([stripePages]digest)
	}
	return slices.DeleteFunc(pages, func(i int) bool {
		page, last := buf[i*pageSize:][:pageSize], t.saved[stripe][i]
		t.saved[stripe][i] = xxh3.Hash128(page)
		return t.saved[stripe][i] == last
	})
}
