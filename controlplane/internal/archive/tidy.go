package archive

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// reservedBytes of the disk's free space are left to Raft alone. Of the rest, the archive takes half at most.
	reservedBytes = 1 << 30
	// A segment is closed at this size on disk, or with this many bytes of lines, or a quarter of Keep after its first.
	maxSegmentBytes = 16 << 20
	maxLineBytes    = 32 << 20
	tidyInterval    = time.Second
)

func freeBytes(dir string) (int64, error) {
	var disk unix.Statfs_t
	err := unix.Statfs(dir, &disk)
	return int64(disk.Bavail) * int64(disk.Bsize), err //nolint:unconvert // Bsize's type differs between systems
}

// Run seals, summarises and drops segments, and copies from peers what this node lacks, until ctx ends.
func (a *Archive) Run(ctx context.Context, peers func() []Peer) {
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { a.copyRegularly(ctx, peers) })
	var warnedAt time.Time
	for ctx.Err() == nil {
		if err := a.tidy(); err != nil && time.Since(warnedAt) > time.Minute {
			warnedAt = time.Now()
			a.cfg.Logger.Error("cannot tidy the records of sandboxes", "error", err)
		}
		select {
		case <-a.tidyDue:
		case <-time.After(tidyInterval):
		case <-ctx.Done():
		}
	}
}

func (a *Archive) segmentBytes() int64 { return min(maxSegmentBytes, a.cfg.MaxBytes/16) }

func (a *Archive) isFull(s status) bool {
	return s.bytes >= a.segmentBytes() || s.work >= maxLineBytes || s.First != 0 && time.Since(time.UnixMilli(s.First)) > a.cfg.Keep/4
}

func (a *Archive) tidy() error {
	r := a.Read()
	if active := r.segments[len(r.segments)-1]; a.isFull(active) {
		_ = active.sync() // so that a crash leaves no gap before the next segment; seal reports a failure
		a.mu.Lock()
		if a.flush(); a.active == active.segment {
			a.roll()
		}
		a.mu.Unlock()
	}
	err := a.trim()
	r = a.Read()
	closed := r.segments[:len(r.segments)-1]
	for _, s := range closed {
		if !s.isSealed {
			err = errors.Join(err, s.seal())
		}
	}
	// A summary needs the records of the sandboxes in it, which may be among those that are yet to be copied.
	if i := slices.IndexFunc(closed, func(s status) bool { return s.isSealed && !s.hasSummary }); i >= 0 && !r.copying {
		if failure := r.writeSummary(closed[i]); !errors.Is(failure, fs.ErrNotExist) {
			err = errors.Join(err, failure)
		}
	}
	return err
}

// bytes returns what the archive takes on disk.
func (r *Reader) bytes() int64 {
	used := bytesOfTotals(r.totals)
	for _, s := range r.segments {
		used += s.bytes
	}
	return used
}

// budget returns what the archive takes on disk, and what it may take.
func (r *Reader) budget() (used, limit int64, _ error) {
	cfg, used := r.archive.cfg, r.bytes()
	free, err := cfg.free()
	if err != nil {
		return used, cfg.MaxBytes, err
	}
	return used, max(0, min(cfg.MaxBytes, (used+free-reservedBytes)/2)), nil
}

// trim drops the oldest segments while they have expired, or leave too little room for those that are to come.
func (a *Archive) trim() error {
	_, limit, err := a.Read().budget()
	headroom := min(4*a.segmentBytes(), limit/4)
	for {
		err = errors.Join(err, a.trimTotals(a.totalsRoom(limit)))
		r := a.Read()
		used, active := r.bytes(), r.segments[len(r.segments)-1]
		done := len(r.segments) == 1 || used <= limit-headroom && time.Since(time.UnixMilli(r.segments[0].Last)) <= a.cfg.Keep
		if !done {
			used = min(used, limit-headroom) // as it will be, so that new records are not lost meanwhile
		}
		a.mu.Lock()
		// A quarter of the headroom is left for the block that passes the mark, and for summaries.
		a.room = limit - headroom/4 - (used - active.bytes)
		a.mu.Unlock()
		if done {
			return err
		}
		err = errors.Join(err, a.dropOldest(r, a.totalsRoom(limit) > 0))
	}
}

// dropOldest drops the reader's first segment, whatever fails. If its totals cannot be written, usage has a gap.
func (a *Archive) dropOldest(r *Reader, keepTotals bool) (err error) {
	oldest, next := r.segments[0], r.segments[1]
	var written totalsFile
	var replaced []totalsFile
	if keepTotals {
		written, replaced, err = r.addToTotals(oldest)
		keepTotals = err == nil
	}
	// The next one's summary needs the records of the sandboxes that ended just before it.
	if keepTotals && next.isSealed && !next.hasSummary {
		err = r.writeSummary(next)
	}
	a.mu.Lock()
	if a.closed = slices.DeleteFunc(slices.Clone(a.closed), func(s *segment) bool { return s == oldest.segment }); keepTotals {
		a.totals = withTotals(a.totals, written)
	}
	a.mu.Unlock()
	if keepTotals {
		err = errors.Join(err, a.removeTotals(replaced))
	}
	return errors.Join(err, oldest.remove())
}

// Stats describes an archive for its node's metrics.
type Stats struct {
	Bytes int64
	// CompleteFor is how far back the archive has everything, up to its Keep.
	CompleteFor time.Duration
}

// Stats returns the present figures.
func (a *Archive) Stats() Stats {
	r, stats := a.Read(), Stats{CompleteFor: a.cfg.Keep}
	stats.Bytes = r.bytes()
	for _, g := range r.gaps() {
		stats.CompleteFor = min(stats.CompleteFor, time.Since(g.to))
	}
	return stats
}
