package fleet

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/gateway"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// ErrHostDown means that no connection to the host could be made, so it did not get the call.
var ErrHostDown = rpc.Errorf(rpc.Unavailable, "the host is not reachable")

// Attempt describes one try to connect to a host.
type Attempt struct {
	// Address is empty if the host has not reported.
	Address string
	// The next try follows RetryOn or, unless it is 0, RetryAfter. With neither, this one is the last.
	RetryOn    <-chan struct{}
	RetryAfter time.Duration
	// Dialed, unless it is nil, sees the outcome and may wrap the connection.
	Dialed func(net.Conn, error) (net.Conn, error)
}

// NewTransport is the one way in which a node reaches a host, whatever address a request names. It
// asks next for each try, counted from 0, and goes on for as long as a restart of hostd takes, or
// until life ends. Then the error is ErrHostDown.
func NewTransport(life context.Context, config *tls.Config, id string, next func(try int) Attempt) *http.Transport {
	t := gateway.NewTransport(config)
	dial := t.DialContext
	t.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
		giveUp := time.After(restartWait)
		for try := 0; ; try++ {
			attempt, cause := next(try), errors.New("it has not reported")
			if attempt.Address != "" {
				c, err := dial(ctx, network, attempt.Address)
				if attempt.Dialed != nil {
					c, err = attempt.Dialed(c, err)
				}
				if cause = err; err == nil {
					return c, nil
				}
			}
			var later <-chan time.Time
			if attempt.RetryAfter > 0 {
				later = time.After(attempt.RetryAfter)
			}
			if attempt.RetryOn != nil || later != nil {
				select {
				case <-attempt.RetryOn:
					continue
				case <-later:
					continue
				case <-giveUp:
				case <-ctx.Done():
				case <-life.Done():
				}
			}
			return nil, fmt.Errorf("%w (%s): %w", ErrHostDown, id, cause)
		}
	}
	return t
}
