package simhost

import (
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"sync"

	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
)

// Site holds the trees of the hosts that have it. A tree is only its limit.
type Site struct {
	ID string

	mu    sync.Mutex
	trees map[string]int64
}

// Trees returns each tree's limit in bytes.
func (s *Site) Trees() map[string]int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.trees)
}

// Echo is the reply to a request for a tree's content.
type Echo struct {
	Host, Method, URI, Body string
}

// Site returns the host's site.
func (h *Host) Site() *Site { return h.cfg.Site }

func (h *Host) handleTrees(mux *http.ServeMux) {
	s := h.cfg.Site
	locked(h, mux, hostrpc.PutTree, func(req hostrpc.PutTreeRequest) (rpc.Empty, error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if _, ok := s.trees[req.Tree]; !ok && !req.Create {
			return rpc.Empty{}, rpc.Errorf(rpc.Damaged, "the files of volume %s are missing", req.Tree)
		}
		if s.trees == nil {
			s.trees = map[string]int64{}
		}
		s.trees[req.Tree] = req.MaxBytes
		return rpc.Empty{}, nil
	})
	locked(h, mux, hostrpc.DeleteTree, func(ref hostrpc.TreeRef) (rpc.Empty, error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.trees, ref.Tree)
		return rpc.Empty{}, nil
	})
	for _, path := range []string{hostrpc.TreeContentPath, hostrpc.TreeCallPath} {
		mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			_ = json.NewEncoder(w).Encode(Echo{h.ID(), r.Method, r.RequestURI, string(body)})
		})
	}
}
