package filetree

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/internal/atomicfile"
	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
)

const (
	siteFile      = "site.id"
	deletedSuffix = ".deleted"
	tendInterval  = 2 * time.Second
	tidyInterval  = time.Minute
)

// ErrElsewhere says that this host is not a tree's home.
var ErrElsewhere = errors.New("another host serves the volume")

// Site is a directory of trees, which other hosts may share. It is safe for concurrent use.
type Site struct {
	// ID is the same on every host that has the directory.
	ID string

	dir, host string
	logger    *slog.Logger

	mu     sync.Mutex
	places map[string]*place
}

// place holds a tree while it is open. Its lock is held to open, close or delete the tree.
type place struct {
	sync.Mutex
	tree *tree
	// retired says that the site has another place for the tree, or none.
	retired bool
}

// Open opens the directory for the host with that ID, and makes it if it is missing.
func Open(dir, host string, logger *slog.Logger) (*Site, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	path := filepath.Join(dir, siteFile)
	id, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		// Of hosts that start together, the first to link wins.
		if err := atomicfile.Write(path+"."+host, []byte(strings.ToLower(rand.Text())), 0o600); err != nil {
			return nil, err
		}
		defer os.Remove(path + "." + host)
		if err := os.Link(path+"."+host, path); err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
		id, err = os.ReadFile(path)
	}
	return &Site{ID: string(id), dir: dir, host: host, logger: logger, places: map[string]*place{}}, err
}

// at calls f with a tree's place, locked.
func (s *Site) at(id string, f func(*place) error) error {
	if !hostrpc.IsTreeName(id) {
		return rpc.Errorf(rpc.Invalid, "%.80q is not a volume's ID", id)
	}
	for {
		s.mu.Lock()
		p := s.places[id]
		if p == nil {
			p = &place{}
			s.places[id] = p
		}
		s.mu.Unlock()
		if p.Lock(); p.retired {
			p.Unlock()
			continue
		}
		defer p.Unlock()
		err := f(p)
		if p.retired = p.tree == nil; p.retired {
			s.mu.Lock()
			delete(s.places, id)
			s.mu.Unlock()
		}
		return err
	}
}

func (p *place) close() (err error) {
	if p.tree != nil {
		err = p.tree.close()
	}
	p.tree = nil
	return err
}

func (s *Site) isHome(id string) bool {
	home, _ := os.ReadFile(filepath.Join(s.dir, id, homeFile))
	return string(home) == s.host
}

// access says how far to go to open a tree.
type access int

const (
	ifHome access = iota
	claim
	create
)

func (s *Site) open(p *place, id string, how access) (err error) {
	if p.tree != nil {
		return nil
	}
	dir := filepath.Join(s.dir, id)
	if how == create {
		err = os.MkdirAll(dir, 0o700)
	}
	if err == nil && !s.isHome(id) {
		if how == ifHome {
			return ErrElsewhere
		}
		err = atomicfile.Write(filepath.Join(dir, homeFile), []byte(s.host), 0o600)
	}
	if err == nil {
		p.tree, err = openTree(dir, how == create)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return rpc.Errorf(rpc.Damaged, "the files of volume %s are missing on host %s", id, s.host)
	} else if err != nil {
		return fmt.Errorf("open volume %s: %w", id, err)
	}
	return nil
}

func (s *Site) tree(id string, how access) (t *tree, err error) {
	err = s.at(id, func(p *place) error {
		err := s.open(p, id, how)
		t = p.tree
		return err
	})
	return t, err
}

// Call carries out a request from a guest on this host, or returns ErrElsewhere.
func (s *Site) Call(id, session string, req fileop.Request) (fileop.Reply, error) {
	return s.call(id, session, req, ifHome)
}

func (s *Site) call(id, session string, req fileop.Request, how access) (fileop.Reply, error) {
	if !hostrpc.IsTreeName(session) {
		return fileop.Reply{}, rpc.Errorf(rpc.Invalid, "%.80q is not a session", session)
	}
	t, err := s.tree(id, how)
	if err != nil {
		return fileop.Reply{}, err
	}
	return t.call(session, req)
}

// Register serves hostrpc's methods and paths for trees.
func (s *Site) Register(mux *http.ServeMux) {
	hostrpc.PutTree.Handle(mux, func(_ context.Context, req hostrpc.PutTreeRequest) (rpc.Empty, error) {
		how := claim
		if req.Create {
			how = create
		}
		t, err := s.tree(req.Tree, how)
		if err == nil {
			err = t.setLimit(req.MaxBytes)
		}
		return rpc.Empty{}, err
	})
	hostrpc.DeleteTree.Handle(mux, func(_ context.Context, ref hostrpc.TreeRef) (rpc.Empty, error) {
		return rpc.Empty{}, s.at(ref.Tree, func(p *place) error { return s.delete(p, ref.Tree) })
	})
	mux.HandleFunc("POST "+hostrpc.TreeCallPath+"{id}/{session}", func(w http.ResponseWriter, r *http.Request) {
		var reply fileop.Reply
		req, err := fileop.ReadRequest(r.Body)
		if err == nil {
			reply, err = s.call(r.PathValue("id"), r.PathValue("session"), req, claim)
		}
		if err != nil {
			rpc.WriteError(w, err)
			return
		}
		_, _ = w.Write(reply.Encode()) // fails only if the caller has gone
	})
	s.registerContent(mux)
}

// delete renames the tree first, so that it is never seen in part. A former home that still has it
// open finds its files gone, and soon lets go.
func (s *Site) delete(p *place, id string) error {
	dir := filepath.Join(s.dir, id)
	if err := errors.Join(p.close(), os.RemoveAll(dir+deletedSuffix)); err != nil {
		return err
	}
	if err := os.Rename(dir, dir+deletedSuffix); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return errors.Join(os.RemoveAll(dir+deletedSuffix), syncPath(s.dir))
}

// eachOpen calls f for each tree that is open, with its place locked, and logs what fails.
func (s *Site) eachOpen(f func(id string, p *place) error) {
	s.mu.Lock()
	places := maps.Clone(s.places)
	s.mu.Unlock()
	for id := range places {
		err := s.at(id, func(p *place) error {
			if p.tree == nil {
				return nil
			}
			return f(id, p)
		})
		if err != nil {
			s.logger.Error("cannot tend a persistent volume", "volume", id, "error", err)
		}
	}
}

// Run lets go of trees that another host has claimed and tidies the others, until ctx ends.
func (s *Site) Run(ctx context.Context) {
	tend, tidy := time.Tick(tendInterval), time.Tick(tidyInterval)
	for {
		select {
		case <-tend:
			s.eachOpen(func(id string, p *place) error {
				if s.isHome(id) {
					return nil
				}
				return p.close()
			})
		case <-tidy:
			life := orphanLife
			if free, total := freeSpace(s.dir); free < max(total/10, 2*reservedBytes) {
				life = orphanRest
			}
			s.eachOpen(func(_ string, p *place) error { return p.tree.tidy(time.Now().Add(-life)) })
		case <-ctx.Done():
			return
		}
	}
}

// Close closes every tree. Call it once nothing uses the site any more.
func (s *Site) Close() { s.eachOpen(func(_ string, p *place) error { return p.close() }) }
