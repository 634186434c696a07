package fleet

import (
	"context"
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

// Transport carries calls and guest traffic to the host, whatever address a request names. While
// hostd restarts, new connections wait for it.
func (f *Fleet) Transport(id string) http.RoundTripper {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.host(id).transport
}

func (f *Fleet) newTransport(id string) *http.Transport {
	t := gateway.NewTransport(f.tlsFor(id))
	dial := t.DialContext
	t.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
		giveUp := time.NewTimer(patience)
		defer giveUp.Stop()
		for {
			f.mu.Lock()
			status, reported := f.hosts[id].status(), f.hosts[id].reported
			f.mu.Unlock()
			cause := errors.New("it has not reported")
			if status.Address != "" && !status.severed {
				c, err := dial(ctx, network, status.Address)
				if err == nil {
					return f.track(id, c), nil
				}
				cause = err
				f.mu.Lock()
				f.hosts[id].refusing = true
				f.mu.Unlock()
			}
			if !status.Gone() {
				select {
				case <-reported:
					continue
				case <-giveUp.C:
				case <-ctx.Done():
				case <-f.ctx.Done():
				}
			}
			return nil, fmt.Errorf("%w (%s): %w", ErrHostDown, id, cause)
		}
	}
	return t
}

// Call invokes a method on the host, once.
func Call[Req, Resp any](ctx context.Context, f *Fleet, host string, m rpc.Method[Req, Resp], req Req) (Resp, error) {
	return m.Call(ctx, rpc.Client{HTTP: &http.Client{Transport: f.Transport(host)}, Base: "https://" + host}, req)
}

// MaxTries bounds how often one step is tried when hostd dies under it.
const MaxTries = 3

// Repeat invokes a method that is safe to repeat, and does so if the connection breaks.
func Repeat[Req, Resp any](ctx context.Context, f *Fleet, host string, m rpc.Method[Req, Resp], req Req) (Resp, error) {
	for try := 1; ; try++ {
		resp, err := Call(ctx, f, host, m, req)
		if !Broken(err) || ctx.Err() != nil || try == MaxTries {
			return resp, err
		}
	}
}

// Broken reports whether a call failed in a way that leaves it unknown what the host did.
func Broken(err error) bool {
	var refusal *rpc.Error
	return err != nil && !errors.As(err, &refusal)
}
