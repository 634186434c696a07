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
	return &Jobs{ctx: ctx, logger: logger, running: map[string]*Job{}, failures: map[string]failure{}}
}

// Start runs work in the background, unless the name is taken. It returns the job that has the name.
func (js *Jobs) Start(name string, work func() error) *Job {
	js.mu.Lock()
	defer js.mu.Unlock()
	if j, ok := js.running[name]; ok {
		return j
	}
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
