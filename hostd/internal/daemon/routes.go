package daemon

import (
	"context"
	"errors"
	"net/http"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/monitor"
)

var errNoVolumes = rpc.Errorf(rpc.Unavailable, "the host's volume server is not running")

// routes serves hostrpc.
func (d *daemon) routes() http.Handler {
	mux := http.NewServeMux()
	hostrpc.Start.Handle(mux, noReply(func(ctx context.Context, req hostrpc.StartRequest) error {
		if d.volumes.status.Load() == nil {
			return errNoVolumes
		}
		return d.sandboxes.Start(ctx, req)
	}))
	hostrpc.Update.Handle(mux, noReply(d.sandboxes.Update))
	hostrpc.Capture.Handle(mux, noReply(d.sandboxes.Capture))
	hostrpc.Stop.Handle(mux, noReply(d.sandboxes.Stop))
	hostrpc.Inspect.Handle(mux, d.sandboxes.Inspect)
	d.images.Handle(mux)
	hostrpc.Metrics.Handle(mux, d.sandboxes.Metrics)
	hostrpc.Journal.Handle(mux, d.sandboxes.Journal)
	d.builder.Register(mux)
	d.trees.Register(mux)
	d.storeRoutes(mux)

	hostrpc.Forget.Handle(mux, func(ctx context.Context, req hostrpc.CaptureList) (rpc.Empty, error) {
		if !req.Durable {
			d.slots.Forget(req.Captures)
		}
		return forward(d, hostrpc.Forget)(ctx, req)
	})
	hostrpc.WaitDurable.Handle(mux, forward(d, hostrpc.WaitDurable))
	hostrpc.Verify.Handle(mux, forward(d, hostrpc.Verify))
	hostrpc.BeginCollection.Handle(mux, func(ctx context.Context, req hostrpc.BeginCollectionRequest) (rpc.Empty, error) {
		d.slots.ShedExpected() // or they would keep the layers of sandboxes that were just deleted
		return forward(d, hostrpc.BeginCollection)(ctx, req)
	})
	hostrpc.Pins.Handle(mux, forward(d, hostrpc.Pins))
	hostrpc.Sweep.Handle(mux, forward(d, hostrpc.Sweep))

	calls := monitor.Calls(mux, d.metrics, d.cfg.Logger)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// By header alone: a guest's path can be anything, and must never reach the mux.
		if _, traffic := r.Header[hostrpc.HeaderSandbox]; traffic {
			d.sandboxes.ServeHTTP(w, r)
			return
		}
		d.calls.RLock()
		defer d.calls.RUnlock()
		calls.ServeHTTP(w, r)
	})
}

func noReply[Req any](f func(context.Context, Req) error) func(context.Context, Req) (rpc.Empty, error) {
	return func(ctx context.Context, req Req) (rpc.Empty, error) { return rpc.Empty{}, f(ctx, req) }
}

// forward passes a call on to the volume server.
func forward[Req, Resp any](d *daemon, m rpc.Method[Req, Resp]) func(context.Context, Req) (Resp, error) {
	return func(ctx context.Context, req Req) (Resp, error) {
		resp, err := m.Call(ctx, d.volumes.client, req)
		if err != nil && !errors.As(err, new(*rpc.Error)) {
			err = rpc.Errorf(rpc.Unavailable, "the host's volume server does not answer: %v", err)
		}
		return resp, err
	}
}
