package daemon

import (
	"context"
	"net/http"
	"runtime"

	"github.com/warren-vm/warren/hostd/internal/diff"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/monitor"
)

var errNoStorage = rpc.Errorf(rpc.Unavailable, "the host's storage server is not running")

// routes serves hostrpc.
func (d *daemon) routes() http.Handler {
	mux := http.NewServeMux()
	hostrpc.Start.Handle(mux, noReply(func(ctx context.Context, req hostrpc.StartRequest) error {
		if d.storage.status.Load() == nil {
			return errNoStorage
		}
		return d.sandboxes.Start(ctx, req)
	}))
	hostrpc.Update.Handle(mux, noReply(d.sandboxes.Update))
	hostrpc.Capture.Handle(mux, d.sandboxes.Capture)
	hostrpc.Stop.Handle(mux, noReply(d.sandboxes.Stop))
	hostrpc.Inspect.Handle(mux, d.sandboxes.Inspect)
	d.images.Handle(mux)
	hostrpc.LatestSamples.Handle(mux, d.sandboxes.LatestSamples)
	hostrpc.Metrics.Handle(mux, d.sandboxes.Metrics)
	hostrpc.Journal.Handle(mux, d.sandboxes.Journal)
	hostrpc.TakeActivity.Handle(mux, d.sandboxes.TakeActivity)
	d.builder.Register(mux)
	hostrpc.Diff.Handle(mux, diff.New(d.host, d.sandboxes, hostrpc.ParallelBuilds(runtime.NumCPU())).Diff)
	d.volumes.Register(mux)
	hostrpc.SetClusterStore.Handle(mux, forward(d, hostrpc.SetClusterStore))
	hostrpc.FindMissing.Handle(mux, forward(d, hostrpc.FindMissing))
	hostrpc.IdentifyStore.Handle(mux, forward(d, hostrpc.IdentifyStore))
	hostrpc.PutProbe.Handle(mux, forward(d, hostrpc.PutProbe))
	hostrpc.TakeProbe.Handle(mux, forward(d, hostrpc.TakeProbe))
	hostrpc.SetCollector.Handle(mux, forward(d, hostrpc.SetCollector))

	hostrpc.Forget.Handle(mux, func(ctx context.Context, req hostrpc.CaptureList) (rpc.Empty, error) {
		if !req.Durable {
			d.slots.Forget(req.Captures)
		}
		return forward(d, hostrpc.Forget)(ctx, req)
	})
	hostrpc.WaitDurable.Handle(mux, forward(d, hostrpc.WaitDurable))
	hostrpc.Verify.Handle(mux, forward(d, hostrpc.Verify))
	hostrpc.BeginCollection.Handle(mux, func(ctx context.Context, req hostrpc.Collection) (rpc.Empty, error) {
		d.slots.DropExpected() // or they would keep the layers of sandboxes that were just deleted
		return forward(d, hostrpc.BeginCollection)(ctx, req)
	})
	hostrpc.Pins.Handle(mux, forward(d, hostrpc.Pins))
	hostrpc.PingStorage.Handle(mux, forward(d, hostrpc.PingStorage))
	hostrpc.OpenLedger.Handle(mux, forward(d, hostrpc.OpenLedger))
	hostrpc.UpdateLedger.Handle(mux, forward(d, hostrpc.UpdateLedger))
	hostrpc.Audit.Handle(mux, forward(d, hostrpc.Audit))
	hostrpc.Sweep.Handle(mux, forward(d, hostrpc.Sweep))

	calls := monitor.Calls(mux, d.metrics, d.cfg.Logger)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// Route by the header alone. A request for a guest can have any path, and must never reach the mux.
		if _, traffic := r.Header[hostrpc.HeaderSandbox]; traffic {
			d.serveTraffic(w, r)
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

// forward passes a call on to the storage server.
func forward[Req, Resp any](d *daemon, m rpc.Method[Req, Resp]) func(context.Context, Req) (Resp, error) {
	return func(ctx context.Context, req Req) (Resp, error) {
		resp, err := m.Call(ctx, d.storage.client, req)
		return resp, storageapi.AsOutage(err)
	}
}
