package layer

import (
	"context"
	"fmt"
	"math"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// roundTime is how often the pacer decides how many cores background work gets.
	roundTime = 20 * time.Millisecond
	// countTime is long enough for each worker to finish a piece of work and call Yield.
	countTime = time.Millisecond
	// backgroundShare is the part of the cores that background work gets however busy they are.
	backgroundShare = 0.25
)

// Pacer makes background work give way to requests when cores are short. The work then gets the
// cores that nothing else wants, and at least backgroundShare of all. The zero value is ready.
type Pacer struct {
	busy    atomic.Bool // a request has come since the last round began
	hurried atomic.Int32
	// load stands in for the machine in tests.
	load func() (runnable, cores int)

	mu    sync.Mutex
	round round
}

// round is a stretch of roundTime. If cores may be short, it begins with a count: every worker stops
// in Yield, and the threads that still run show how many cores are wanted for other things. As many
// workers as there are cores left then go on, and the others rest until the next round.
type round struct {
	end   time.Time
	count *count // nil if all workers may run
}

type count struct {
	workers int           // guarded by the pacer's lock
	cores   float64       // for the workers; set under that lock, and above zero once done is closed
	done    chan struct{} // closed when the count is over
}

// Foreground notes a request. It is cheap enough for every read and write.
func (p *Pacer) Foreground() {
	if !p.busy.Load() {
		p.busy.Store(true)
	}
}

// Hurry lets background work run at full speed until done is called, because a caller waits for it.
func (p *Pacer) Hurry() (done func()) {
	p.hurried.Add(1)
	return func() { p.hurried.Add(-1) }
}

// Yield is called between small pieces of background work. It returns ctx's error.
func (p *Pacer) Yield(ctx context.Context) error {
	runtime.Gosched()
	for p.hurried.Load() == 0 && ctx.Err() == nil {
		r, place := p.joinCount()
		if r.count == nil {
			break
		}
		if place == 0 {
			time.Sleep(countTime)
			p.endCount(r.count)
		}
		<-r.count.done
		// The worker that gets only part of a core runs for that part of the round.
		part := min(max(r.count.cores-float64(place), 0), 1)
		time.Sleep(time.Until(r.end.Add(-time.Duration(part * float64(roundTime)))))
		if part > 0 {
			break
		}
	}
	return ctx.Err()
}

// joinCount returns the round and how many workers were counted before the caller. The round has
// no count if the caller may go on.
func (p *Pacer) joinCount() (_ round, place int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if now := time.Now(); !now.Before(p.round.end) {
		last := p.round.count
		p.round = round{end: now.Add(roundTime)}
		// If workers had to rest in the last round, count again: the machine may look idle only because they did.
		rested := last != nil && float64(last.workers) > last.cores
		if p.busy.Swap(false) && (rested || p.overloaded()) {
			p.round.count = &count{done: make(chan struct{})}
		}
	}
	c := p.round.count
	if c == nil || c.cores > 0 {
		return round{}, 0
	}
	c.workers++
	return p.round, c.workers - 1
}

func (p *Pacer) endCount(c *count) {
	runnable, cores := p.readLoad()
	others := runnable - 1 // than this thread
	p.mu.Lock()
	defer p.mu.Unlock()
	c.cores = max(float64(cores-others), backgroundShare*float64(cores))
	close(c.done)
}

func (p *Pacer) overloaded() bool {
	runnable, cores := p.readLoad()
	return runnable > cores
}

// readLoad returns how many of the machine's threads run or wait for a core just now, and the
// number of cores.
func (p *Pacer) readLoad() (runnable, cores int) {
	if p.load != nil {
		return p.load()
	}
	text, _ := os.ReadFile("/proc/loadavg")
	return runnableThreads(string(text)), runtime.NumCPU()
}

// runnableThreads reads the text of /proc/loadavg. If it cannot, it takes every core to be wanted.
func runnableThreads(loadavg string) (n int) {
	var average float64
	if _, err := fmt.Sscanf(loadavg, "%f %f %f %d/", &average, &average, &average, &n); err != nil {
		return math.MaxInt32
	}
	return n
}
