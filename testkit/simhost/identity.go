package simhost

import (
	"cmp"
	"crypto/rand"
	"net/http"
	"slices"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Unnamed is the Config.StoreAt of a host whose storage server does not say which store it has.
const Unnamed = "-"

// SetStore changes the host's store, or its way to it.
func (h *Host) SetStore(s *Store, at string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.cfg.Store, h.cfg.StoreAt = s, at
}

// storeStatus and checkMayDelete need h.mu.
func (h *Host) storeStatus() hostrpc.StoreStatus {
	if h.cfg.StoreAt == Unnamed {
		return hostrpc.StoreStatus{}
	}
	s := h.cfg.Store
	s.mu.Lock()
	defer s.mu.Unlock()
	return hostrpc.StoreStatus{Location: cmp.Or(h.cfg.StoreAt, "store"), ID: s.id, Collector: s.collector, Full: s.full, Told: h.told}
}

func (h *Host) checkMayDelete() error {
	if h.storeStatus().Collector != h.told.Collector {
		return rpc.Errorf(rpc.Conflict, "this cluster may not delete in the store")
	}
	return nil
}

// inStore serves a method under the mutexes of the host and its store.
func inStore[Req, Resp any](h *Host, mux *http.ServeMux, m rpc.Method[Req, Resp], f func(*Store, Req) Resp) {
	locked(h, mux, m, func(req Req) (Resp, error) {
		s := h.cfg.Store
		s.mu.Lock()
		defer s.mu.Unlock()
		return f(s, req), nil
	})
}

func (h *Host) handleStore(mux *http.ServeMux) {
	inStore(h, mux, hostrpc.SetClusterStore, func(_ *Store, told hostrpc.ClusterStore) (none rpc.Empty) {
		h.told = told
		return none
	})
	inStore(h, mux, hostrpc.FindMissing, func(s *Store, list hostrpc.CaptureList) hostrpc.CaptureList {
		return hostrpc.CaptureList{Captures: slices.DeleteFunc(list.Captures, func(id string) bool {
			_, stored := s.images[id]
			return stored
		})}
	})
	inStore(h, mux, hostrpc.IdentifyStore, func(s *Store, _ rpc.Empty) string {
		s.id = cmp.Or(s.id, rand.Text())
		return s.id
	})
	inStore(h, mux, hostrpc.PutProbe, func(s *Store, name string) (none rpc.Empty) {
		if s.probes == nil {
			s.probes = map[string]bool{}
		}
		s.probes[name] = true
		return none
	})
	inStore(h, mux, hostrpc.TakeProbe, func(s *Store, name string) bool {
		defer delete(s.probes, name)
		return s.probes[name]
	})
	inStore(h, mux, hostrpc.SetCollector, func(s *Store, c hostrpc.ClusterStore) (none rpc.Empty) {
		s.collector = c.Collector
		return none
	})
}
