package store

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// damagedAttempts is how often a read must find damage before it is blamed on the object, and not on the transfer.
const damagedAttempts = 3

// Retry repeats a small read or delete until it succeeds. It returns rpc.Damaged once that has
// been the answer three times, and rpc.Unavailable once the outage limit has passed.
func (s *Store) Retry(ctx context.Context, attempt func(context.Context) error) error {
	return s.RetryElsewhere(ctx, "the store", attempt)
}

// RetryElsewhere is Retry for another source of data, which its error names.
func (s *Store) RetryElsewhere(ctx context.Context, source string, attempt func(context.Context) error) error {
	start := time.Now()
	var backoff Backoff
	for damaged := 0; ; {
		attemptCtx, cancel := context.WithTimeout(ctx, s.attemptTimeout())
		err := attempt(attemptCtx)
		cancel()
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(err, rpc.Damaged):
			if damaged++; damaged == damagedAttempts {
				return err
			}
		case time.Since(start) >= s.outageLimit:
			return rpc.Errorf(rpc.Unavailable, "%s has been unavailable for %v: %v", source, s.outageLimit, err)
		}
		if err := backoff.Wait(ctx); err != nil {
			return err
		}
	}
}

// Persist repeats work that bounds its own time, for as long as it fails with rpc.Unavailable and the outage limit has not
// passed. It does not wait for a store that is known not to be the cluster's.
func (s *Store) Persist(ctx context.Context, work func() error) error {
	var backoff Backoff
	for start := time.Now(); ; {
		err := work()
		if !errors.Is(err, rpc.Unavailable) || time.Since(start) >= s.outageLimit || s.Mismatch() != nil || backoff.Wait(ctx) != nil {
			return err
		}
	}
}

// attemptTimeout bounds one small request to a store that does not answer.
func (s *Store) attemptTimeout() time.Duration {
	return min(max(s.outageLimit, 5*time.Second), 20*time.Second)
}

// Backoff spaces out attempts, from milliseconds to two seconds. The zero value is ready.
type Backoff struct{ last time.Duration }

// Wait sleeps until the next attempt is due, or ctx ends.
func (b *Backoff) Wait(ctx context.Context) error {
	b.last = min(max(2*b.last, 10*time.Millisecond), 2*time.Second)
	await.Sleep(ctx, b.last/2+rand.N(b.last/2))
	return ctx.Err()
}
