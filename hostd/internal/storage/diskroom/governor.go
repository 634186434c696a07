package diskroom

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/layered"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/await"
)

const (
	// roundGap is the least time between two rounds, however many writers ask for one.
	roundGap      = 10 * time.Millisecond
	parallelMoves = 4
	// moveRetry is the wait after a failed move.
	moveRetry = 500 * time.Millisecond
)

// Config is what a Governor works with.
type Config struct {
	// Dir is on the file system to govern.
	Dir string
	// HoldsStore says that the store is on that file system too. Nothing is then moved, since a move would fill it.
	HoldsStore bool
	Cache      *cache.Cache
	Library    *layer.Library
	Pool       *layered.Pool
	// Changed is called when Status has changed enough to be reported.
	Changed func()
	Logger  *slog.Logger
}

// Governor works in rounds. Each reads the disk, limits the cache, starts moves, and gives every writer an allowance.
type Governor struct {
	cfg    Config
	ctx    context.Context
	cancel context.CancelFunc
	work   sync.WaitGroup
	woken  chan struct{}
	rounds await.Signal

	reported storageapi.Disk // as of the last call of Changed; only rounds use it

	mu         sync.Mutex
	writers    map[*Writer]bool
	latest     reading
	moves      int
	movedBytes int64
	failure    error // of the last move, unless it succeeded
	failedAt   time.Time
}

// Open makes the first round, and goes on in the background until Close.
func Open(cfg Config) (*Governor, error) {
	g := &Governor{cfg: cfg, woken: make(chan struct{}, 1), writers: map[*Writer]bool{}}
	g.ctx, g.cancel = context.WithCancel(context.Background())
	if _, err := g.round(); err != nil {
		g.cancel()
		return nil, err
	}
	g.work.Go(g.run)
	return g, nil
}

// Close ends the rounds and the moves, and waits for them.
func (g *Governor) Close() {
	g.cancel()
	g.work.Wait()
}

// Status describes the disk as of the last round.
func (g *Governor) Status() storageapi.Disk {
	g.mu.Lock()
	defer g.mu.Unlock()
	r := g.latest
	status := storageapi.Disk{Level: r.level(), Bytes: r.size, AvailableBytes: max(r.available, 0), MovedBytes: g.movedBytes}
	for w := range g.writers {
		if w.waiting.Load() > 0 && w.held || w.refused.Load() > 0 {
			status.Held++
		}
	}
	return status
}

// wake asks for a round now.
func (g *Governor) wake() { await.Nudge(g.woken) }

// await asks for a round, and looks at done after each one until it is true.
func (g *Governor) await(ctx context.Context, done func() bool) error {
	next := g.rounds.Next()
	for g.wake(); ; {
		select {
		case <-next:
		case <-ctx.Done():
			return ctx.Err()
		}
		if next = g.rounds.Next(); done() {
			return nil
		}
	}
}

func (g *Governor) run() {
	for await.Sleep(g.ctx, roundGap) {
		interval, err := g.round()
		if err != nil {
			g.cfg.Logger.Error("Cannot read how full the host's disk is", "error", err)
			interval = mostInterval
		}
		select {
		case <-g.woken:
		case <-time.After(interval - roundGap):
		case <-g.ctx.Done():
		}
	}
}

// round returns the time until the next is due.
func (g *Governor) round() (time.Duration, error) {
	r, err := g.read()
	if err == nil && g.cfg.Cache.SetLimit(r.cacheLimit()) {
		r, err = g.read()
	}
	if err != nil {
		return 0, err
	}
	g.cfg.Pool.SetMergeRoom(r.mergeBytes())
	g.mu.Lock()
	g.latest = r
	interval := g.grantAllowances(r)
	g.startMoves(r)
	g.mu.Unlock()
	g.rounds.Raise()
	g.report(r)
	return interval, nil
}

func (g *Governor) read() (reading, error) {
	var fs unix.Statfs_t
	if err := unix.Statfs(g.cfg.Dir, &fs); err != nil {
		return reading{}, &os.PathError{Op: "statfs", Path: g.cfg.Dir, Err: err}
	}
	if fs.Blocks == 0 { // it has no size, as a tmpfs may not
		fs.Blocks, fs.Bavail = 1<<32, 1<<32
	}
	r := reading{
		size: int64(fs.Blocks) * fs.Frsize, available: int64(fs.Bavail) * fs.Frsize,
		cache: g.cfg.Cache.DiskBytes(), local: g.cfg.Library.LocalBytes(),
	}
	now := time.Now()
	g.mu.Lock()
	defer g.mu.Unlock()
	for w := range g.writers {
		all, unfrozen := w.source.LocalBytes()
		w.local, r.local = all, r.local+unfrozen
		if now.Before(w.reservedUntil) {
			r.available, r.reserved = r.available-w.reserved, r.reserved+w.reserved
		}
	}
	return r, nil
}

// grantAllowances returns the time until it should be called again. The caller holds mu.
func (g *Governor) grantAllowances(r reading) time.Duration {
	active, interval := 0, r.interval()
	for w := range g.writers {
		if w.allowance.Load() != w.granted {
			active++
		}
	}
	for w := range g.writers {
		allowance, waiting := r.allowance(w.local, active), w.waiting.Load() > 0
		if held := allowance == 0 && (waiting || w.held); held != w.held {
			if w.held = held; held {
				g.cfg.Logger.Warn("Writes wait for room on the host's disk", "slot", w.name, "mib", w.local>>20)
			}
		}
		if allowance == 0 && w.capturing.Load() {
			allowance = 1 // which admits one request
		}
		// The allowance may not cover all waiting requests, so start the next round soon.
		if w.grant(allowance); allowance > 0 && waiting && w.refused.Load() == 0 {
			interval = roundGap
		}
	}
	return interval
}

// startMoves starts to move data to the store, from the largest writers first. The caller holds mu.
func (g *Governor) startMoves(r reading) {
	if g.cfg.HoldsStore || r.level() < storageapi.DiskMoving || time.Since(g.failedAt) < moveRetry {
		return
	}
	var moving int64
	for w := range g.writers {
		moving += w.moving
	}
	for _, w := range slices.SortedFunc(maps.Keys(g.writers), func(a, b *Writer) int { return cmp.Compare(b.local, a.local) }) {
		if g.moves < parallelMoves && w.moving == 0 && r.worthMoving(w.local, moving) {
			g.moves, w.moving, moving = g.moves+1, w.local, moving+w.local
			g.work.Go(func() { g.move(w) })
		}
	}
}

func (g *Governor) move(w *Writer) {
	bytes, err := w.source.Move(w.ctx)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.moves, w.moving, g.movedBytes = g.moves-1, 0, g.movedBytes+bytes
	switch {
	case err != nil && w.ctx.Err() == nil:
		if g.failure == nil {
			g.cfg.Logger.Warn("Cannot move written data to the store, and will try again", "slot", w.name, "error", err)
		}
		g.failure, g.failedAt = err, time.Now()
	case bytes > 0:
		g.cfg.Logger.Info("Moved written data to the store, for lack of room", "slot", w.name, "mib", bytes>>20)
		g.failure = nil
		g.wake()
	}
}

func (g *Governor) report(r reading) {
	now, last := storageapi.Disk{Level: r.level(), AvailableBytes: max(r.available, 0)}, g.reported
	if now.Level != last.Level {
		g.cfg.Logger.Info("Disk pressure has changed", "pressure", now.Level, "available_mib", now.AvailableBytes>>20)
	} else if change := now.AvailableBytes - last.AvailableBytes; max(change, -change) < r.smallBytes() {
		return
	}
	g.reported = now
	g.cfg.Changed()
}
