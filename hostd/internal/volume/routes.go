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

// homeWait is how long a node's call waits for the leader to make this host the volume's home.
const homeWait = 5 * time.Second

func checkNames(id, session string) error {
	if !hostrpc.IsVolumeName(id) || !hostrpc.IsVolumeName(session) {
		return rpc.Errorf(rpc.Invalid, "%.80q and %.80q are not a volume's ID and a session", id, session)
	}
	return nil
}

// Call carries out a request from a guest on this host, or returns ErrElsewhere.
func (s *Server) Call(ctx context.Context, id, session string, req fileop.Request) (fileop.Reply, error) {
	if err := checkNames(id, session); err != nil {
		return fileop.Reply{}, err
	}
	if _, err := os.Stat(filepath.Join(s.localDir, id)); err != nil {
		return fileop.Reply{}, ErrElsewhere // without asking the store
	}
	v, err := s.get(ctx, id)
	if err != nil {
		return fileop.Reply{}, err
	}
	return v.call(ctx, session, req)
}

// awaitVolume returns the volume for a call that a node has sent here. If the store does not name this host as the home,
// the host's report asks the leader to settle that, and the call waits up to homeWait.
func (s *Server) awaitVolume(ctx context.Context, id string) (*volume, error) {
	for giveUp := time.After(homeWait); ; {
		s.mu.Lock()
		opened := s.opened.Next()
		s.mu.Unlock()
		v, err := s.get(ctx, id)
		if err == nil && v.admit(ctx) != nil && v.ended.Load() {
			continue
		} else if !errors.Is(err, ErrElsewhere) {
			return v, err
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

// Report returns the volumes' part of the host's report.
func (s *Server) Report() *hostrpc.VolumeReport {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.unserved, func(_ string, at time.Time) bool { return time.Since(at) > homeWait })
	return &hostrpc.VolumeReport{Unserved: slices.Sorted(maps.Keys(s.unserved))}
}

// Register serves hostrpc's methods and paths for volumes.
func (s *Server) Register(mux *http.ServeMux) {
	hostrpc.PutVolume.Handle(mux, s.put)
	hostrpc.ReleaseVolume.Handle(mux, func(ctx context.Context, ref hostrpc.VolumeRef) (rpc.Empty, error) {
		return rpc.Empty{}, s.withHandle(ctx, ref.Volume, func(h *handle) error { return s.release(ctx, h, ref.Volume) })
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

func (s *Server) relayed(r *http.Request) (fileop.Reply, error) {
	id, session := r.PathValue("id"), r.PathValue("session")
	req, err := fileop.ReadRequest(r.Body)
	if err := errors.Join(err, checkNames(id, session)); err != nil {
		return fileop.Reply{}, err
	}
	v, err := s.awaitVolume(r.Context(), id)
	if err != nil {
		return fileop.Reply{}, err
	}
	return v.call(r.Context(), session, req)
}

func (s *Server) put(ctx context.Context, req hostrpc.PutVolumeRequest) (reply hostrpc.PutVolumeReply, _ error) {
	var v *volume
	err := s.withHandle(ctx, req.Volume, func(h *handle) (err error) {
		if open := h.volume.Load(); open != nil {
			_ = open.checkClaim(ctx) // ends a volume that another host has had meanwhile; an outage shows below
		}
		if v, err = s.open(h, req.Volume); errors.Is(err, ErrElsewhere) {
			v, err = s.takeOver(s.life, req.Volume, req)
			h.volume.Store(v)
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
	if !v.readOnly() {
		if err := errors.Join(v.setLimit(req.MaxBytes), v.sync(ctx)); err != nil {
			return reply, err
		}
	}
	reply.Stored, err = v.log.Whole(ctx)
	return reply, err
}

func (s *Server) delete(ctx context.Context, ref hostrpc.VolumeRef) (result hostrpc.SweepResult, err error) {
	err = s.withHandle(ctx, ref.Volume, func(h *handle) error {
		if err := s.cfg.Store.CheckMayDelete(ctx); err != nil {
			return err
		}
		if err := errors.Join(h.close(), os.RemoveAll(filepath.Join(s.localDir, ref.Volume))); err != nil {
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
