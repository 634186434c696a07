package term

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/internal/collection"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// CallTimeout ends a call to a host that reports but never answers.
	CallTimeout = 10 * time.Minute
	// StopTimeout is how long a caller waits for a host to let go of what Raft has already deleted.
	StopTimeout = 3 * time.Second
	// ProbeTimeout bounds the question whether a host still has a capture.
	ProbeTimeout = 5 * time.Second
	// parallelHostCalls bounds the calls that EachHost has in flight.
	parallelHostCalls = 64
)

// Call invokes a method that is safe to repeat, for as long as the term lasts.
func Call[Req, Resp any](t *Term, host string, m rpc.Method[Req, Resp], req Req) (Resp, error) {
	ctx, cancel := context.WithTimeout(t.Ctx, CallTimeout)
	defer cancel()
	return fleet.Repeat(ctx, t.Fleet, host, m, req)
}

// CallUnlessFrozen is Call, but gives up with collection.ErrFrozen on a host whose storage server is frozen.
func CallUnlessFrozen[Req, Resp any](t *Term, host string, m rpc.Method[Req, Resp], req Req) (Resp, error) {
	ctx, cancel := context.WithTimeout(t.Ctx, CallTimeout)
	defer cancel()
	return collection.UnlessFrozen(ctx, t.Fleet.Client(host), func(ctx context.Context) (Resp, error) {
		return fleet.Repeat(ctx, t.Fleet, host, m, req)
	})
}

// CallOnce invokes a method that is not safe to repeat.
func CallOnce[Req, Resp any](t *Term, host string, m rpc.Method[Req, Resp], req Req) (Resp, error) {
	ctx, cancel := context.WithTimeout(t.Ctx, CallTimeout)
	defer cancel()
	return fleet.Call(ctx, t.Fleet, host, m, req)
}

// HostError keeps a host's code only if it means the same to a user. A host's NotFound, for one,
// does not say that the user's sandbox is missing.
func HostError(action, host string, err error) error {
	code := rpc.Internal
	for _, kept := range []rpc.Code{rpc.Busy, rpc.Unavailable, rpc.Damaged} {
		if errors.Is(err, kept) {
			code = kept
		}
	}
	return rpc.Errorf(code, "%s on host %s: %v", action, host, err)
}

// EachHost calls f for the hosts side by side, and returns the first error. rpc.Conflict, by which a
// host says that the cluster may not delete, is returned as it is.
func EachHost(hosts []string, action string, f func(host string) error) error {
	var g errgroup.Group
	g.SetLimit(parallelHostCalls)
	for _, host := range hosts {
		g.Go(func() error {
			if err := f(host); errors.Is(err, rpc.Conflict) {
				return err
			} else if err != nil {
				return HostError(action, host, err)
			}
			return nil
		})
	}
	return g.Wait()
}

// AnyHost returns a ready host, which may be cordoned.
func (t *Term) AnyHost(ctx context.Context) (string, error) {
	need := fleet.NeedAny(nil)
	need.OrCordoned = true
	hosts, err := t.Fleet.Candidates(ctx, need)
	if err != nil {
		return "", err
	}
	return hosts[0].ID, nil
}

// AwaitHost waits until a suitable host is ready, or ctx ends.
func (t *Term) AwaitHost(ctx context.Context, suitable func(fleet.Status) bool) (fleet.Status, error) {
	need := fleet.Need{CaptureFor: func(h fleet.Status) (string, bool) { return "", suitable(h) }}
	for {
		changed := t.Fleet.Changed()
		if hosts, err := t.Fleet.Candidates(ctx, need); err == nil {
			return hosts[0], nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return fleet.Status{}, ctx.Err()
		}
	}
}
