package volume

import (
	"cmp"
	"container/list"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/hostd/internal/volume/volumelog"
	"github.com/warren-vm/warren/internal/atomicfile"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	dirIDFile  = "site.id"
	bootIDFile = "/proc/sys/kernel/random/boot_id"
	// defaultLease must be the same on all hosts, and at least twice flushInterval.
	defaultLease = 2 * time.Second
	// closeTimeout bounds the last upload of a volume that is closed.
	closeTimeout = 5 * time.Second
)

// ErrElsewhere says that this host is not a volume's home.
var ErrElsewhere = errors.New("another host serves the volume")

// Config is the argument of Open.
type Config struct {
	// Dir is hostd's --persistent-dir, which other hosts may share.
	Dir    string
	Host   string
	Store  volumelog.Objects
	Logger *slog.Logger

	// Tests set these. BootID differs after each boot, and Lease is how long a home serves after it
	// has seen its claim. LockLease is how long a session keeps its locks after it was last renewed.
	BootID           string
	Lease, LockLease time.Duration
}

// Server serves the volumes whose home this host is. It is safe for concurrent use.
type Server struct {
	// DirID identifies Config.Dir. It is the same on every host that shares the directory.
	DirID string

	cfg Config
	// localDir has a directory for each volume that this host serves.
	localDir string
	cache    *cache
	// life bounds the opening of a volume, which goes on if its caller gives up.
	life context.Context
	end  context.CancelFunc

	mu      sync.Mutex
	handles map[string]*handle
	// unserved has the time of the last node's call for each volume whose home this host is not.
	unserved map[string]time.Time
	opened   await.Signal
}

// handle holds a volume while it is open.
type handle struct {
	// turn is a lock, held to open, close or delete the volume.
	turn   chan struct{}
	volume atomic.Pointer[volume]
	// retired says that the handle has been removed from Server.handles.
	retired bool
}

// Open returns a server with no open volumes. It makes the directory if it is missing.
func Open(cfg Config) (*Server, error) {
	cfg.Lease, cfg.LockLease = cmp.Or(cfg.Lease, defaultLease), cmp.Or(cfg.LockLease, defaultLockLease)
	if cfg.BootID == "" {
		id, err := os.ReadFile(bootIDFile)
		if err != nil {
			return nil, fmt.Errorf("identify this boot: %w", err)
		}
		cfg.BootID = strings.TrimSpace(string(id))
	}
	s := &Server{cfg: cfg, localDir: filepath.Join(cfg.Dir, cfg.Host+".local"), handles: map[string]*handle{}, unserved: map[string]time.Time{}}
	s.cache = &cache{byPath: map[string]*list.Element{}, space: func() (free, total uint64) { return freeSpace(s.localDir) }}
	err := os.MkdirAll(s.localDir, 0o700)
	if err == nil {
		s.DirID, err = readDirID(cfg.Dir, cfg.Host)
	}
	s.life, s.end = context.WithCancel(context.Background())
	return s, err
}

func readDirID(dir, host string) (string, error) {
	path := filepath.Join(dir, dirIDFile)
	id, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		// Of hosts that start together, the first to link wins.
		if err := atomicfile.Write(path+"."+host, []byte(strings.ToLower(rand.Text())), 0o600); err != nil {
			return "", err
		}
		defer os.Remove(path + "." + host)
		if err := os.Link(path+"."+host, path); err != nil && !errors.Is(err, fs.ErrExist) {
			return "", err
		}
		id, err = os.ReadFile(path)
	}
	return string(id), err
}

// withHandle calls f with a volume's handle, locked.
func (s *Server) withHandle(ctx context.Context, id string, f func(*handle) error) error {
	if !hostrpc.IsVolumeName(id) {
		return rpc.Errorf(rpc.Invalid, "%.80q is not a volume's ID", id)
	}
	for {
		s.mu.Lock()
		h := s.handles[id]
		if h == nil {
			h = &handle{turn: make(chan struct{}, 1)}
			s.handles[id] = h
		}
		s.mu.Unlock()
		select {
		case h.turn <- struct{}{}:
		case <-ctx.Done():
			return rpc.Errorf(rpc.Unavailable, "volume %s is still being opened on host %s", id, s.cfg.Host)
		}
		if h.retired {
			<-h.turn
			continue
		}
		defer func() { <-h.turn }()
		err := f(h)
		if h.retired = h.volume.Load() == nil; h.retired {
			s.mu.Lock()
			delete(s.handles, id)
			s.mu.Unlock()
		}
		return err
	}
}

// close tries to store the volume's changes, and then closes it. Even after the claim is lost, the next home may find them.
func (h *handle) close() error {
	v := h.volume.Swap(nil)
	if v == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	_ = v.finish(ctx) // the next hostd tries again, or else guests learn of the loss
	return v.close()
}

// open returns the volume, or ErrElsewhere. The caller holds the handle.
func (s *Server) open(h *handle, id string) (*volume, error) {
	if v := h.volume.Load(); v != nil && !v.ended.Load() {
		return v, nil
	}
	if err := h.close(); err != nil {
		return nil, err
	}
	v, err := s.reopen(s.life, id)
	h.volume.Store(v)
	return v, err
}

func (s *Server) get(ctx context.Context, id string) (v *volume, err error) {
	err = s.withHandle(ctx, id, func(h *handle) (err error) {
		v, err = s.open(h, id)
		return err
	})
	return v, err
}

// openVolumes returns the open volumes. It does not wait for those that are being opened.
func (s *Server) openVolumes() map[string]*volume {
	s.mu.Lock()
	defer s.mu.Unlock()
	volumes := map[string]*volume{}
	for id, h := range s.handles {
		if v := h.volume.Load(); v != nil {
			volumes[id] = v
		}
	}
	return volumes
}

// Close stores what it can, and closes every volume. Call it once nothing uses the server any more.
func (s *Server) Close() {
	s.end()
	var closing sync.WaitGroup
	for id := range s.openVolumes() {
		closing.Go(func() { s.logFailure(id, s.withHandle(context.Background(), id, (*handle).close)) })
	}
	closing.Wait()
}
