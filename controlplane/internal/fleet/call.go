package fleet

import (
	"context"
	"errors"
	"net/http"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Transport carries calls and guest traffic to the host, whatever address a request names. While
// hostd restarts, new connections wait for it.
func (f *Fleet) Transport(id string) http.RoundTripper {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.host(id).transport
}

// newTransport dials the address of the host's last report, and again after each new report.
func (f *Fleet) newTransport(id string) *http.Transport {
	return NewTransport(f.ctx, f.tlsFor(id), id, func(int) Attempt {
		f.mu.Lock()
		defer f.mu.Unlock()
		h := f.hosts[id]
		status, attempt := h.status(), Attempt{Dialed: h.dialed}
		if !status.severed {
			attempt.Address = status.Address
		}
		if !status.Gone() {
			attempt.RetryOn = h.reported
		}
		return attempt
	})
}

// Client makes calls to the host.
func (f *Fleet) Client(host string) rpc.Client {
	return rpc.Client{HTTP: &http.Client{Transport: f.Transport(host)}, Base: "https://" + host}
}

// Call invokes a method on the host, once.
func Call[Req, Resp any](ctx context.Context, f *Fleet, host string, m rpc.Method[Req, Resp], req Req) (Resp, error) {
	return m.Call(ctx, f.Client(host), req)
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
	return err != nil && !errors.As(err, new(*rpc.Error))
}
