package volume

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// homeWait is how long a node's call waits for the leader to make this host the tree's home.
const homeWait = 5 * time.Second

func checkNames(id, session string) error {
	if !hostrpc.IsVolumeName(id) || !hostrpc.IsVolumeName(session) {
		return rpc.Errorf(rpc.Invalid, "%.80q and %.80q are not a volume's ID and a session", id, session)
	}
	return nil
}

// Call carries out a request from a guest on this host, or returns ErrElsewhere.
func (s *Site) Call(ctx context.Context, id, session string, req fileop.Request) (fileop.Reply, error) {
	if err := checkNames(id, session); err != nil {
		return fileop.Reply{}, err
	}
	if _, err := os.Stat(filepath.Join(s.localDir, id)); err != nil {
		return fileop.Reply{}, ErrElsewhere // without asking the store
	}
	t, err := s.tree(ctx, id)
	if err != nil {
		return fileop.Reply{}, err
	}
	return t.call(ctx, session, req)
}

// awaitTree returns the tree for a node's call. The node takes this host for the home, and if the
// store does not, the host's report asks the leader to settle that.
func (s *Site) awaitTree(ctx context.Context, id string) (*tree, error) {
	for giveUp := time.After(homeWait); ; {
		s.mu.Lock()
		opened := s.opened.Next()
		s.mu.Unlock()
		t, err := s.tree(ctx, id)
		if err == nil && t.admit(ctx) != nil && t.ended.Load() {
			continue
		} else if !errors.Is(err, ErrElsewhere) {
			return t, err
		}
		s.mu.Lock()
		s.unserved[id] = time.Now()
		s.mu.Unlock()
		select {
		case <-opened:
			continue
		case <-giveUp:
		case <-ctx.Done():
		}
		return nil, rpc.Errorf(rpc.Unavailable, "host %s has not taken over volume %s yet; if that lasts, the leader's log says why", s.cfg.Host, id)
	}
}

// Report is for the host's report.
func (s *Site) Report() *hostrpc.VolumeReport {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.unserved, func(_ string, at time.Time) bool { return time.Since(at) > homeWait })
	return &hostrpc.VolumeReport{Unserved: slices.Sorted(maps.Keys(s.unserved))}
}

// Register serves hostrpc's methods and paths for trees.
func (s *Site) Register(mux *http.ServeMux) {
	hostrpc.PutVolume.Handle(mux, s.put)
	hostrpc.ReleaseVolume.Handle(mux, func(ctx context.Context, ref hostrpc.VolumeRef) (rpc.Empty, error) {
		return rpc.Empty{}, s.at(ctx, ref.Volume, func(p *place) error { return s.release(ctx, p, ref.Volume) })
	})
	hostrpc.DeleteVolume.Handle(mux, s.delete)
	hostrpc.SweepVolumes.Handle(mux, s.sweep)
	mux.HandleFunc("POST "+hostrpc.VolumeCallPath+"{id}/{session}", func(w http.ResponseWriter, r *http.Request) {
		if reply, err := s.relayed(r); err != nil {
			rpc.WriteError(w, err)
		} else {
			_, _ = w.Write(reply.Encode()) // fails only if the caller has gone
		}
	})
	s.registerContent(mux)
}

func (s *Site) relayed(r *http.Request) (fileop.Reply, error) {
	id, session := r.PathValue("id"), r.PathValue("session")
	req, err := fileop.ReadRequest(r.Body)
	if err := errors.Join(err, checkNames(id, session)); err != nil {
		return fileop.Reply{}, err
	}
	t, err := s.awaitTree(r.Context(), id)
	if err != nil {
		return fileop.Reply{}, err
	}
	return t.call(r.Context(), session, req)
}

func (s *Site) put(ctx context.Context, req hostrpc.PutVolumeRequest) (reply hostrpc.PutVolumeReply, _ error) {
	var t *tree
	err := s.at(ctx, req.Volume, func(p *place) (err error) {
		if open := p.tree.Load(); open != nil {
			_ = open.checkClaim(ctx) // ends a tree that another host has had meanwhile; an outage shows below
		}
		if t, err = s.open(p, req.Volume); errors.Is(err, ErrElsewhere) {
			t, err = s.takeOver(s.life, req.Volume, req)
			p.tree.Store(t)
		}
		return err
	})
	if err != nil {
		return reply, err
	}
	s.mu.Lock()
	delete(s.unserved, req.Volume)
	s.opened.Raise()
	s.mu.Unlock()
	if !t.readOnly() {
		if err := errors.Join(t.setLimit(req.MaxBytes), t.sync(ctx)); err != nil {
			return reply, err
		}
	}
	reply.Stored, err = t.log.Whole(ctx)
	return reply, err
}

func (s *Site) delete(ctx context.Context, ref hostrpc.VolumeRef) (result hostrpc.SweepResult, err error) {
	err = s.at(ctx, ref.Volume, func(p *place) error {
		if err := s.cfg.Store.CheckMayDelete(ctx); err != nil {
			return err
		}
		if err := errors.Join(p.close(), os.RemoveAll(filepath.Join(s.localDir, ref.Volume))); err != nil {
			return err
		}
		deleted, err := s.log(ref.Volume).Destroy(ctx)
		if count(&result, deleted); err != nil {
			return err
		}
		return removeLegacy(filepath.Join(s.cfg.Dir, ref.Volume))
	})
	return result, err
}
