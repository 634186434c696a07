package docker

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// This file has what the endpoint does for containers without being asked.

const (
	// lifetime is how far off a container's deadline is put. Every endpoint of the team renews it once half has passed, so
	// the cluster pauses a container only if no endpoint has run for that long.
	lifetime      = 24 * time.Hour
	renewInterval = time.Hour
	retryInterval = 10 * time.Second
	// roundTimeout ends a round of renewals, or of taking up containers, in which a call gets no answer.
	roundTimeout = 5 * time.Minute
	// settleTimeout is how long a stop waits for the removal that it sets off.
	settleTimeout = 5 * time.Second
	// parallelCalls bounds the calls that are made for many containers at once.
	parallelCalls = 32
)

// tend renews deadlines until ctx ends. Beside that it takes up the containers that an endpoint with this owner has left,
// so that a guest that does not answer holds up no renewal.
func (cs *containers) tend(ctx context.Context) {
	cs.background.Go(func() { cs.persist(ctx, cs.adoptAll) })
	for {
		cs.persist(ctx, cs.renewAll)
		if !await.Sleep(ctx, renewInterval) {
			return
		}
	}
}

// persist tries a round of work until it succeeds or ctx ends.
func (cs *containers) persist(ctx context.Context, round func(context.Context) error) {
	for {
		bounded, cancel := context.WithTimeout(ctx, roundTimeout)
		err := round(bounded)
		if cancel(); err == nil || ctx.Err() != nil {
			return
		}
		cs.log.Warn("cannot look after the containers, and will try again", "error", err)
		await.Sleep(ctx, retryInterval)
	}
}

func (cs *containers) renewAll(ctx context.Context) error {
	began := time.Now()
	all, err := cs.all(ctx)
	if err != nil {
		return err
	}
	cs.forgetUnlisted(all, began)
	return forEach(all, func(c *box) error {
		if sb := c.Sandbox; !sb.Deadline.IsZero() && time.Until(sb.Deadline) < lifetime/2 {
			_, err := cs.api.SetTimeout(ctx, sb.ID, client.TimeoutRequest{TimeoutSeconds: int(lifetime.Seconds())})
			if !errors.Is(err, client.ErrConflict) { // it has just been paused
				return err
			}
		}
		return nil
	})
}

func (cs *containers) adoptAll(ctx context.Context) error {
	owned, err := cs.list(ctx, map[string]string{keyOwner: cs.owner})
	if err != nil {
		return err
	}
	return forEach(owned, func(c *box) error {
		if !c.needsWatch() {
			return nil
		}
		return cs.adopt(ctx, c)
	})
}

// forEach calls f for all the containers, several at a time. One that has been removed meanwhile is no error.
func forEach(all []*box, f func(*box) error) error {
	var g errgroup.Group
	g.SetLimit(parallelCalls)
	for _, c := range all {
		g.Go(func() error {
			if err := f(c); !isGone(err) {
				return err
			}
			return nil
		})
	}
	return g.Wait()
}

// forgetUnlisted forgets the containers that others have removed.
func (cs *containers) forgetUnlisted(all []*box, listedAt time.Time) {
	listed := map[string]bool{}
	for _, c := range all {
		listed[c.ID] = true
	}
	var gone []*box
	cs.mu.Lock()
	for id, c := range cs.known {
		// A newer one can have been created during the listing. The hour allows for the cluster's clock.
		if !listed[id] && listedAt.Sub(c.Sandbox.CreatedAt) > time.Hour {
			gone = append(gone, c)
		}
	}
	cs.mu.Unlock()
	for _, c := range gone {
		cs.forget(c)
	}
}

// adopt publishes a container's ports again, and watches for its end.
func (cs *containers) adopt(ctx context.Context, listed *box) error {
	c, err := cs.bySandbox(ctx, listed.Sandbox.ID, listed.ID)
	if err != nil {
		return err
	}
	c.turn.Lock()
	defer c.turn.Unlock()
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	o, err := cs.look(ctx, c)
	if err != nil {
		return err
	}
	if o.state().Running {
		if err := cs.ports.open(c); err != nil {
			cs.log.Warn("cannot publish a container's ports again", "container", c.Name, "error", err)
		}
	}
	cs.watch(c)
	return nil
}

// needsWatch reports whether the endpoint must act when the container ends.
func (s *spec) needsWatch() bool {
	return s.Host.AutoRemove || s.Host.PublishAllPorts || len(s.Host.PortBindings) > 0
}

// watch settles a container once it does not run. The caller holds its turn.
func (cs *containers) watch(c *box) {
	if c.watched || !c.needsWatch() || cs.life.Err() != nil {
		return
	}
	c.watched = true
	cs.background.Go(func() {
		for {
			// Whatever ends this, settle finds out what it means.
			broken := cs.follow(cs.life, c, envd.FollowRequest{}, true, func(e envd.EntrypointEvent) (bool, error) {
				return e.Status != nil && !e.Status.Running(), nil
			})
			switch done, err := cs.settle(cs.life, c, true); {
			case cs.life.Err() != nil, isGone(err), done && err == nil:
				return
			case err != nil:
				cs.log.Warn("cannot tidy up after a container, and will try again", "container", c.Name, "error", err)
				await.Sleep(cs.life, retryInterval)
			case broken != nil:
				await.Sleep(cs.life, longestPause)
			}
		}
	})
}

// settle does what follows a container's end: it closes its ports, and removes it if that was asked for. It reports false
// if the container runs. The goroutine of watch says that it is the caller, and ends after true and no error.
func (cs *containers) settle(ctx context.Context, c *box, watcher bool) (bool, error) {
	c.turn.Lock()
	o, err := cs.look(ctx, c)
	idle := err == nil && !o.state().Running
	if idle {
		cs.ports.close(c.ID)
		c.watched = c.watched && !watcher
	}
	neverRan := idle && c.startFailed && !o.stopped()
	c.turn.Unlock()
	if neverRan && c.Host.AutoRemove {
		return true, cs.remove(ctx, c) // its readers wait for a run that will not come
	}
	if !idle || !c.Host.AutoRemove || !o.stopped() {
		return idle, err
	}
	if err := c.awaitReaders(ctx); err != nil {
		return true, err
	}
	return true, cs.remove(ctx, c)
}

// settleSoon lets a caller that has stopped a container find its ports and its name free. What it leaves undone, the
// goroutine of watch finishes.
func (cs *containers) settleSoon(ctx context.Context, c *box) {
	if c.needsWatch() {
		ctx, cancel := context.WithTimeout(ctx, settleTimeout)
		defer cancel()
		_, _ = cs.settle(ctx, c, false)
	}
}

// hold puts off the container's automatic removal until release, which may be called more than once.
func (c *box) hold() (release func()) {
	c.update(func() { c.readers++ })
	return sync.OnceFunc(func() { c.update(func() { c.readers-- }) })
}

func (c *box) awaitReaders(ctx context.Context) error {
	for {
		c.mu.Lock()
		readers, changed := c.readers, c.changed
		c.mu.Unlock()
		if readers == 0 {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// removeOwned removes the containers that have this endpoint's owner.
func (cs *containers) removeOwned(ctx context.Context) error {
	owned, err := cs.list(ctx, map[string]string{keyOwner: cs.owner})
	if err != nil {
		return err
	}
	return forEach(owned, func(c *box) error { return cs.remove(ctx, c) })
}
