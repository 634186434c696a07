package term

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	firstBackoff = 250 * time.Millisecond
	lastBackoff  = 16 * time.Second
	// failureKeptFor is how long a failure lengthens the wait after the next.
	failureKeptFor = 10 * lastBackoff
)

// Jobs owns the leader's background goroutines. At most one job runs under each name. A job that
// fails keeps its name for a growing while, and whatever started it will start it again.
type Jobs struct {
	ctx    context.Context
	logger *slog.Logger
	wg     sync.WaitGroup

	mu       sync.Mutex
	running  map[string]*Job
	failures map[string]failure
	// groups counts the jobs of each group that are at work.
	groups map[string]int
	// swept is when old failures were last deleted.
	swept  time.Time
	change await.Signal
}

// Job is one run of background work.
type Job struct {
	// Done is closed once Err is set.
	Done chan struct{}
	Err  error
}

type failure struct {
	backoff time.Duration
	at      time.Time
}

func (f failure) old() bool { return time.Since(f.at) > failureKeptFor }

func newJobs(ctx context.Context, logger *slog.Logger) *Jobs {
	return &Jobs{ctx: ctx, logger: logger, running: map[string]*Job{}, failures: map[string]failure{}, groups: map[string]int{}}
}

// Start runs work in the background, unless the name is taken. It returns the job that has the name.
func (js *Jobs) Start(name string, work func() error) *Job {
	js.mu.Lock()
	defer js.mu.Unlock()
	if j, ok := js.running[name]; ok {
		return j
	}
	return js.start(name, work)
}

// StartInGroup is Start, except that it does nothing while limit jobs of the group are at work. It then
// reports that the group is full. It is for callers that will ask again, and keeps a long line from taking a
// goroutine for each place.
func (js *Jobs) StartInGroup(group string, limit int, name string, work func() error) (full bool) {
	js.mu.Lock()
	defer js.mu.Unlock()
	if full = js.groups[group] >= limit; full || js.running[name] != nil {
		return full
	}
	js.groups[group]++
	js.start(name, func() error {
		defer js.leave(group)
		return work()
	})
	return false
}

func (js *Jobs) leave(group string) {
	js.mu.Lock()
	defer js.mu.Unlock()
	if js.groups[group]--; js.groups[group] == 0 {
		delete(js.groups, group)
	}
}

// start needs js.mu, and a name that is free.
func (js *Jobs) start(name string, work func() error) *Job {
	j := &Job{Done: make(chan struct{})}
	if js.ctx.Err() != nil {
		j.Err = ErrSteppedDown
		close(j.Done)
		return j
	}
	js.running[name] = j
	js.wg.Go(func() {
		j.Err = work()
		close(j.Done)
		if j.Err != nil && js.ctx.Err() == nil {
			js.backOff(name, j.Err)
		}
		js.mu.Lock()
		defer js.mu.Unlock()
		if delete(js.running, name); j.Err == nil {
			delete(js.failures, name)
		}
		js.change.Raise()
	})
	return j
}

func (js *Jobs) backOff(name string, err error) {
	js.mu.Lock()
	if time.Since(js.swept) > failureKeptFor {
		maps.DeleteFunc(js.failures, func(_ string, f failure) bool { return f.old() })
		js.swept = time.Now()
	}
	backoff := firstBackoff
	if last := js.failures[name]; !last.old() {
		backoff = min(2*last.backoff, lastBackoff)
	}
	js.failures[name] = failure{backoff, time.Now()}
	js.mu.Unlock()

	level := slog.LevelWarn
	if errors.Is(err, rpc.Busy) || errors.Is(err, rpc.NotFound) {
		level = slog.LevelDebug // a full host, or a race with a delete
	}
	js.logger.Log(js.ctx, level, "background job failed", "job", name, "error", err)
	await.Sleep(js.ctx, backoff)
}

// Ended returns a channel that is closed when a name next becomes free.
func (js *Jobs) Ended() <-chan struct{} {
	js.mu.Lock()
	defer js.mu.Unlock()
	return js.change.Next()
}

// Wait returns when all jobs have ended. Call it once no more can start, as when the term is over.
func (js *Jobs) Wait() {
	js.Ended() // takes the mutex, and so waits for a Start that saw the context alive
	js.wg.Wait()
}
