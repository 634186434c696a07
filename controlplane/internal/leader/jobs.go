package leader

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
)

// jobs owns the leader's background goroutines. At most one job runs under each name. A job that
// fails keeps its name for a growing while, and whatever started it will start it again.
type jobs struct {
	ctx    context.Context
	logger *slog.Logger
	wg     sync.WaitGroup

	mu       sync.Mutex
	running  map[string]*job
	failures map[string]failure
	change   await.Signal
}

type job struct {
	// done is closed once err is set.
	done chan struct{}
	err  error
}

type failure struct {
	backoff time.Duration
	at      time.Time
}

func newJobs(ctx context.Context, logger *slog.Logger) *jobs {
	return &jobs{ctx: ctx, logger: logger, running: map[string]*job{}, failures: map[string]failure{}}
}

// start runs work in the background, unless the name is taken. It returns the job that has the name.
func (js *jobs) start(name string, work func() error) *job {
	js.mu.Lock()
	defer js.mu.Unlock()
	if j, ok := js.running[name]; ok {
		return j
	}
	j := &job{done: make(chan struct{})}
	if js.ctx.Err() != nil {
		j.err = errSteppedDown
		close(j.done)
		return j
	}
	js.running[name] = j
	js.wg.Go(func() {
		j.err = work()
		close(j.done)
		if j.err != nil && js.ctx.Err() == nil {
			js.backOff(name, j.err)
		}
		js.mu.Lock()
		defer js.mu.Unlock()
		if delete(js.running, name); j.err == nil {
			delete(js.failures, name)
		}
		js.change.Raise()
	})
	return j
}

func (js *jobs) backOff(name string, err error) {
	js.mu.Lock()
	maps.DeleteFunc(js.failures, func(_ string, f failure) bool { return time.Since(f.at) > 10*lastBackoff })
	backoff := min(max(2*js.failures[name].backoff, firstBackoff), lastBackoff)
	js.failures[name] = failure{backoff, time.Now()}
	js.mu.Unlock()

	level := slog.LevelWarn
	if errors.Is(err, rpc.Busy) || errors.Is(err, rpc.NotFound) {
		level = slog.LevelDebug // a full host, or a race with a delete
	}
	js.logger.Log(js.ctx, level, "background job failed", "job", name, "error", err)
	await.Sleep(js.ctx, backoff)
}

// ended returns a channel that is closed when a name next becomes free.
func (js *jobs) ended() <-chan struct{} {
	js.mu.Lock()
	defer js.mu.Unlock()
	return js.change.Next()
}

// wait returns when all jobs have ended. The context must have, so that none starts meanwhile.
func (js *jobs) wait() {
	js.ended() // waits out a start that saw the context alive
	js.wg.Wait()
}
