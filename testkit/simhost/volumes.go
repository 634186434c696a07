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

// Site holds the volumes that an earlier release left on the hosts that have it.
type Site struct {
	ID string

	volumes volumes
}

// Volume is all that is simulated of a volume.
type Volume struct {
	MaxBytes int64
	// Home is empty once the volume is released.
	Home string
}

type volumes struct {
	mu  sync.Mutex
	all map[string]Volume
}

func (t *volumes) list() map[string]Volume {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.all)
}

func (t *volumes) put(id string, volume Volume) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.all == nil {
		t.all = map[string]Volume{}
	}
	t.all[id] = volume
}

func (t *volumes) take(id string) (volume Volume, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	volume, ok = t.all[id]
	delete(t.all, id)
	return volume, ok
}

// Volumes returns the volumes in the store.
func (s *Store) Volumes() map[string]Volume { return s.volumes.list() }

// SetHome makes a host the home of a volume in the store, behind the control plane's back.
func (s *Store) SetHome(id, host string) { s.volumes.put(id, Volume{s.Volumes()[id].MaxBytes, host}) }

// MoveToSite makes a volume one that an earlier release has left on the host.
func (h *Host) MoveToSite(id string) {
	volume, _ := h.cfg.Store.volumes.take(id)
	h.cfg.Site.volumes.put(id, volume)
}

// Echo is the reply to a request for a volume's content.
type Echo struct {
	Host, Method, URI, Body string
}

// Site returns the host's site.
func (h *Host) Site() *Site { return h.cfg.Site }

// volumeHome is the part of a host that serves volumes.
type volumeHome struct{ host *Host }

func (v volumeHome) put(req hostrpc.PutVolumeRequest) (hostrpc.PutVolumeReply, error) {
	site, store := &v.host.cfg.Site.volumes, &v.host.cfg.Store.volumes
	_, stored := store.list()[req.Volume]
	if _, atSite := site.take(req.Volume); !stored && !atSite && !req.Create {
		return hostrpc.PutVolumeReply{}, rpc.Errorf(rpc.Damaged, "the files of volume %s are missing", req.Volume)
	}
	store.put(req.Volume, Volume{req.MaxBytes, v.host.ID()})
	v.host.unserved = slices.DeleteFunc(v.host.unserved, func(id string) bool { return id == req.Volume })
	return hostrpc.PutVolumeReply{Stored: true}, nil
}

func (v volumeHome) handle(mux *http.ServeMux) {
	store := v.host.cfg.Store
	locked(v.host, mux, hostrpc.PutVolume, v.put)
	locked(v.host, mux, hostrpc.ReleaseVolume, func(ref hostrpc.VolumeRef) (rpc.Empty, error) {
		if store.Volumes()[ref.Volume].Home == v.host.ID() {
			store.SetHome(ref.Volume, "")
		}
		return rpc.Empty{}, nil
	})
	locked(v.host, mux, hostrpc.DeleteVolume, func(ref hostrpc.VolumeRef) (result hostrpc.SweepResult, _ error) {
		v.host.cfg.Site.volumes.take(ref.Volume)
		if _, ok := store.volumes.take(ref.Volume); ok {
			result.Objects = 1
		}
		return result, nil
	})
	locked(v.host, mux, hostrpc.SweepVolumes, func(hostrpc.SweepVolumesRequest) (none hostrpc.SweepResult, _ error) { return none, nil })
	for _, path := range []string{hostrpc.VolumeContentPath, hostrpc.VolumeCallPath} {
		mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			id, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, path), "/")
			if volume, ok := store.Volumes()[id]; ok && volume.Home != v.host.ID() {
				v.host.mu.Lock()
				defer v.host.mu.Unlock()
				v.host.unserved = append(v.host.unserved, id)
				rpc.WriteError(w, rpc.Errorf(rpc.Unavailable, "this host is not the volume's home"))
				return
			}
			_ = json.NewEncoder(w).Encode(Echo{v.host.ID(), r.Method, r.RequestURI, string(body)})
		})
	}
}
