package simhost

import (
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Site holds the trees that an earlier release left on the hosts that have it.
type Site struct {
	ID string

	trees trees
}

// Tree is all that is simulated of a tree.
type Tree struct {
	MaxBytes int64
	// Home is empty once the tree is released.
	Home string
}

type trees struct {
	mu  sync.Mutex
	all map[string]Tree
}

func (t *trees) list() map[string]Tree {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.all)
}

func (t *trees) put(id string, tree Tree) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.all == nil {
		t.all = map[string]Tree{}
	}
	t.all[id] = tree
}

func (t *trees) take(id string) (tree Tree, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	tree, ok = t.all[id]
	delete(t.all, id)
	return tree, ok
}

// Trees returns the trees in the store.
func (s *Store) Trees() map[string]Tree { return s.trees.list() }

// SetHome makes a host the home of a tree in the store, behind the control plane's back.
func (s *Store) SetHome(id, host string) { s.trees.put(id, Tree{s.Trees()[id].MaxBytes, host}) }

// MoveToSite makes a tree one that an earlier release has left on the host.
func (h *Host) MoveToSite(id string) {
	tree, _ := h.cfg.Store.trees.take(id)
	h.cfg.Site.trees.put(id, tree)
}

// Echo is the reply to a request for a tree's content.
type Echo struct {
	Host, Method, URI, Body string
}

// Site returns the host's site.
func (h *Host) Site() *Site { return h.cfg.Site }

func (h *Host) putTree(req hostrpc.PutTreeRequest) (hostrpc.PutTreeReply, error) {
	site, store := &h.cfg.Site.trees, &h.cfg.Store.trees
	_, stored := store.list()[req.Tree]
	if _, atSite := site.take(req.Tree); !stored && !atSite && !req.Create {
		return hostrpc.PutTreeReply{}, rpc.Errorf(rpc.Damaged, "the files of volume %s are missing", req.Tree)
	}
	store.put(req.Tree, Tree{req.MaxBytes, h.ID()})
	h.unserved = slices.DeleteFunc(h.unserved, func(id string) bool { return id == req.Tree })
	return hostrpc.PutTreeReply{Stored: true}, nil
}

func (h *Host) handleTrees(mux *http.ServeMux) {
	store := h.cfg.Store
	locked(h, mux, hostrpc.PutTree, h.putTree)
	locked(h, mux, hostrpc.ReleaseTree, func(ref hostrpc.TreeRef) (rpc.Empty, error) {
		if store.Trees()[ref.Tree].Home == h.ID() {
			store.SetHome(ref.Tree, "")
		}
		return rpc.Empty{}, nil
	})
	locked(h, mux, hostrpc.DeleteTree, func(ref hostrpc.TreeRef) (result hostrpc.SweepResult, _ error) {
		h.cfg.Site.trees.take(ref.Tree)
		if _, ok := store.trees.take(ref.Tree); ok {
			result.Objects = 1
		}
		return result, nil
	})
	locked(h, mux, hostrpc.SweepTrees, func(hostrpc.SweepTreesRequest) (none hostrpc.SweepResult, _ error) { return none, nil })
	for _, path := range []string{hostrpc.TreeContentPath, hostrpc.TreeCallPath} {
		mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			id, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, path), "/")
			if tree, ok := store.Trees()[id]; ok && tree.Home != h.ID() {
				h.mu.Lock()
				defer h.mu.Unlock()
				h.unserved = append(h.unserved, id)
				rpc.WriteError(w, rpc.Errorf(rpc.Unavailable, "this host is not the volume's home"))
				return
			}
			_ = json.NewEncoder(w).Encode(Echo{h.ID(), r.Method, r.RequestURI, string(body)})
		})
	}
}
