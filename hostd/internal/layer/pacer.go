package layer

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// While requests keep coming, background work rests for restTime after each workTime.
const (
	workTime = 2 * time.Millisecond
	restTime = 8 * time.Millisecond
)

// Activity tells one watcher whether requests have come. The zero value is ready.
type Activity struct{ seen atomic.Bool }

// Note is cheap enough for every read and write.
func (a *Activity) Note() {
	if !a.seen.Load() {
		a.seen.Store(true)
	}
}

// Take reports whether Note has been called since the last Take.
func (a *Activity) Take() bool { return a.seen.Swap(false) }

// Pacer makes background work give way to requests, without ever stopping it. The zero value is
// ready.
type Pacer struct {
	busy    Activity
	hurried atomic.Int32

	mu       sync.Mutex // held while resting, so that all workers rest together
	lastRest time.Time
}

// Foreground notes a request. It is cheap enough for every read and write.
func (p *Pacer) Foreground() { p.busy.Note() }

// Hurry suspends resting until done is called, because a caller waits for the background work.
func (p *Pacer) Hurry() (done func()) {
	p.hurried.Add(1)
	return func() { p.hurried.Add(-1) }
}

// Yield is called between small pieces of background work. It returns ctx's error.
func (p *Pacer) Yield(ctx context.Context) error {
	runtime.Gosched()
	if p.hurried.Load() == 0 {
		p.mu.Lock()
		if time.Since(p.lastRest) >= workTime && p.busy.Take() {
			time.Sleep(restTime)
			p.lastRest = time.Now()
		}
		p.mu.Unlock()
	}
	return ctx.Err()
}
