package bench

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/client"
)

// simulation is what the benchmarks without VMs share: real nodes, simulated hosts, and clients.
type simulation struct {
	*run
	hostCount, clients int
	// key is the admin's, once the first node has made it.
	key string
}

// latencies holds, for each step of a load, the nanoseconds of every call.
type latencies [][]float64

func (l latencies) quantile(step int, q float64) time.Duration {
	return time.Duration(quantile(l[step], q))
}

// upTo returns a function that returns true for its first n calls.
func upTo(n int) func() bool {
	var given atomic.Int64
	return func() bool { return given.Add(1) <= int64(n) }
}

// keepAlive returns a client that keeps a connection for each of its callers.
func keepAlive(callers int) *http.Client {
	return &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: callers + 1}}
}

// load has every client repeat the steps, without pausing, while more returns true. The steps of one
// pass share a string, in which a create leaves the sandbox's ID for the delete.
func (c *simulation) load(ctx context.Context, more func() bool, steps ...func(context.Context, *string) error) (latencies, error) {
	all := make(latencies, len(steps))
	var mu sync.Mutex
	g, ctx := errgroup.WithContext(ctx)
	for range c.clients {
		g.Go(func() error {
			own := make(latencies, len(steps))
			for more() {
				var shared string
				for i, step := range steps {
					began := time.Now()
					if err := step(ctx, &shared); err != nil {
						return err
					}
					own[i] = append(own[i], float64(time.Since(began)))
				}
			}
			mu.Lock()
			defer mu.Unlock()
			for i := range all {
				all[i] = slices.Concat(all[i], own[i])
			}
			return nil
		})
	}
	err := g.Wait()
	return all, err
}

// createAndDelete is a load of two steps: a create, and the delete of that sandbox.
func (c *simulation) createAndDelete(ctx context.Context, api *client.Client, source func() string, more func() bool) (latencies, error) {
	return c.load(ctx, more,
		func(ctx context.Context, id *string) error {
			sb, err := api.CreateSandbox(ctx, client.CreateSandboxRequest{Template: source(), TimeoutSeconds: lifetimeSeconds})
			*id = sb.ID
			return err
		},
		func(ctx context.Context, id *string) error { return api.DeleteSandbox(ctx, *id) })
}

// createDuring does a task while the clients create and delete. It adds the task's time to the series
// of that name, and the creates' 99th percentile to another.
func (c *simulation) createDuring(ctx context.Context, api *client.Client, source func() string, name string, task func() error) error {
	var over atomic.Bool
	var elapsed time.Duration
	failed, first := make(chan error, 1), upTo(c.clients)
	go func() {
		began := time.Now()
		err := task()
		elapsed = time.Since(began)
		over.Store(true)
		failed <- err
	}()
	took, err := c.createAndDelete(ctx, api, source, func() bool { return first() || !over.Load() })
	if err := errors.Join(err, <-failed); err != nil {
		return fmt.Errorf("during a %s: %w", name, err)
	}
	c.say("a %s took %.0f ms, and %d creates during it had a p99 of %.1f ms", name, milliseconds(elapsed), len(took[0]), milliseconds(took.quantile(0, 0.99)))
	c.report.addTime(name, elapsed)
	c.report.addTime(name+"_create_p99", took.quantile(0, 0.99))
	return nil
}
