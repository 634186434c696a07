package simhost

import (
	"context"
	"maps"
	"net/http"
	"slices"

	"github.com/warren-vm/warren/internal/collection/ledger"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// pass is the host's part in collection. As the sweeper it runs the storage server's own code.
type pass struct {
	sweeper ledger.Sweeper

	// Guarded by Host.mu:
	id      string
	pinned  map[string]bool
	written map[string]hostrpc.ManifestSummary
}

// upload needs h.mu.
func (h *Host) upload(id string, img image) {
	if h.pass.written == nil {
		h.pass.written = map[string]hostrpc.ManifestSummary{}
	}
	h.pass.written[id] = summaryOf(id, &img)
	h.cfg.Store.put(id, &img)
}

func (h *Host) objectStore() objectStore {
	h.mu.Lock()
	defer h.mu.Unlock()
	return objectStore{h.cfg.Store, h}
}

func (h *Host) handleCollection(mux *http.ServeMux) {
	locked(h, mux, hostrpc.BeginCollection, func(c hostrpc.Collection) (none rpc.Empty, _ error) {
		h.pass.id, h.pass.pinned = c.ID, map[string]bool{}
		for id := range h.held {
			h.pin(id)
		}
		return none, nil
	})
	locked(h, mux, hostrpc.Pins, func(c hostrpc.Collection) (list hostrpc.PinList, _ error) {
		if c.ID != h.pass.id {
			return list, rpc.Errorf(rpc.NotFound, "no such collection")
		}
		list.Captures, list.Written.Captures = slices.Collect(maps.Keys(h.pass.pinned)), h.pass.written
		h.pass.id, h.pass.pinned, h.pass.written = "", nil, nil
		return list, nil
	})
	locked(h, mux, hostrpc.PingStorage, func(none rpc.Empty) (rpc.Empty, error) { return none, nil })
	hostrpc.OpenLedger.Handle(mux, func(ctx context.Context, session string) (hostrpc.OpenLedgerReply, error) {
		return h.pass.sweeper.Open(ctx, h.objectStore(), session)
	})
	hostrpc.UpdateLedger.Handle(mux, func(_ context.Context, u hostrpc.LedgerUpdate) (rpc.Empty, error) {
		return rpc.Empty{}, h.pass.sweeper.Update(u)
	})
	hostrpc.Audit.Handle(mux, func(ctx context.Context, req hostrpc.AuditRequest) (rpc.Empty, error) {
		return rpc.Empty{}, h.pass.sweeper.Audit(ctx, req)
	})
	hostrpc.Sweep.Handle(mux, func(ctx context.Context, req hostrpc.SweepRequest) (hostrpc.SweepResult, error) {
		result, err := h.pass.sweeper.Sweep(ctx, req, func(ledger.Needed) {})
		s := h.objectStore()
		s.mu.Lock()
		defer s.mu.Unlock()
		s.due = !result.Due.IsZero()
		return result, err
	})
}
