package daemon

import (
	"net/http"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// storeRoutes passes on the calls by which the control plane judges the host's store.
func (d *daemon) storeRoutes(mux *http.ServeMux) {
	hostrpc.SetClusterStore.Handle(mux, forward(d, hostrpc.SetClusterStore))
	hostrpc.FindMissing.Handle(mux, forward(d, hostrpc.FindMissing))
	hostrpc.IdentifyStore.Handle(mux, forward(d, hostrpc.IdentifyStore))
	hostrpc.PutProbe.Handle(mux, forward(d, hostrpc.PutProbe))
	hostrpc.TakeProbe.Handle(mux, forward(d, hostrpc.TakeProbe))
	hostrpc.SetCollector.Handle(mux, forward(d, hostrpc.SetCollector))
}
