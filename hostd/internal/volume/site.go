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
	siteFile   = "site.id"
	bootIDFile = "/proc/sys/kernel/random/boot_id"
	// defaultLease must be the same on all hosts, and at least twice flushInterval.
	defaultLease = 2 * time.Second
	// closeTimeout bounds the last upload of a tree that is closed.
	closeTimeout = 5 * time.Second
)

// ErrElsewhere says that this host is not a tree's home.
var ErrElsewhere = errors.New("another host serves the volume")

// Config is the argument of Open.
type Config struct {
	// Dir is the site, which other hosts may share.
	Dir    string
	Host   string
	Store  volumelog.Objects
	Logger *slog.Logger

	// Tests set these. BootID differs after each boot, and Lease is how long a home serves after it
	// has seen its claim. LockLease is how long a session keeps its locks after it was last renewed.
	BootID           string
	Lease, LockLease time.Duration
}

// Site serves the trees whose home this host is. It is safe for concurrent use.
type Site struct {
	// ID is the same on every host that has the directory.
	ID string

	cfg Config
	// localDir has a directory for each tree that this host serves.
	localDir string
	cache    *cache
	// life bounds the opening of a tree, which goes on if its caller gives up.
	life context.Context
	end  context.CancelFunc

	mu     sync.Mutex
	places map[string]*place
	// unserved has the time of the last node's call for each tree whose home this host is not.
	unserved map[string]time.Time
	opened   await.Signal
}

// place holds a tree while it is open.
type place struct {
	// turn is taken to open, close or delete the tree.
	turn chan struct{}
	tree atomic.Pointer[tree]
	// retired says that the site has another place for the tree, or none.
	retired bool
}

// Open makes the directory if it is missing.
func Open(cfg Config) (*Site, error) {
	cfg.Lease, cfg.LockLease = cmp.Or(cfg.Lease, defaultLease), cmp.Or(cfg.LockLease, defaultLockLease)
	if cfg.BootID == "" {
		id, err := os.ReadFile(bootIDFile)
		if err != nil {
			return nil, fmt.Errorf("identify this boot: %w", err)
		}
		cfg.BootID = strings.TrimSpace(string(id))
	}
	s := &Site{cfg: cfg, localDir: filepath.Join(cfg.Dir, cfg.Host+".local"), places: map[string]*place{}, unserved: map[string]time.Time{}}
	s.cache = &cache{byPath: map[string]*list.Element{}, space: func() (free, total uint64) { return freeSpace(s.localDir) }}
	err := os.MkdirAll(s.localDir, 0o700)
	if err == nil {
		s.ID, err = siteID(cfg.Dir, cfg.Host)
	}
	s.life, s.end = context.WithCancel(context.Background())
	return s, err
}

func siteID(dir, host string) (string, error) {
	path := filepath.Join(dir, siteFile)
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

// at calls f with a tree's place, locked.
func (s *Site) at(ctx context.Context, id string, f func(*place) error) error {
	if !hostrpc.IsVolumeName(id) {
		return rpc.Errorf(rpc.Invalid, "%.80q is not a volume's ID", id)
	}
	for {
		s.mu.Lock()
		p := s.places[id]
		if p == nil {
			p = &place{turn: make(chan struct{}, 1)}
			s.places[id] = p
		}
		s.mu.Unlock()
		select {
		case p.turn <- struct{}{}:
		case <-ctx.Done():
			return rpc.Errorf(rpc.Unavailable, "volume %s is still being opened on host %s", id, s.cfg.Host)
		}
		if p.retired {
			<-p.turn
			continue
		}
		defer func() { <-p.turn }()
		err := f(p)
		if p.retired = p.tree.Load() == nil; p.retired {
			s.mu.Lock()
			delete(s.places, id)
			s.mu.Unlock()
		}
		return err
	}
}

// close first tries to send what waits. If the tree has lost its claim, its successor may still find that.
func (p *place) close() error {
	t := p.tree.Swap(nil)
	if t == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	_ = t.finish(ctx) // the next hostd tries again, or else guests learn of the loss
	return t.close()
}

// open returns the tree, or ErrElsewhere. It needs the place locked.
func (s *Site) open(p *place, id string) (*tree, error) {
	if t := p.tree.Load(); t != nil && !t.ended.Load() {
		return t, nil
	}
	if err := p.close(); err != nil {
		return nil, err
	}
	t, err := s.reopen(s.life, id)
	p.tree.Store(t)
	return t, err
}

func (s *Site) tree(ctx context.Context, id string) (t *tree, err error) {
	err = s.at(ctx, id, func(p *place) (err error) {
		t, err = s.open(p, id)
		return err
	})
	return t, err
}

// openTrees does not wait for those that are being opened.
func (s *Site) openTrees() map[string]*tree {
	s.mu.Lock()
	defer s.mu.Unlock()
	trees := map[string]*tree{}
	for id, p := range s.places {
		if t := p.tree.Load(); t != nil {
			trees[id] = t
		}
	}
	return trees
}

// Close stores what it can, and closes every tree. Call it once nothing uses the site any more.
func (s *Site) Close() {
	s.end()
	var closing sync.WaitGroup
	for id := range s.openTrees() {
		closing.Go(func() { s.complain(id, s.at(context.Background(), id, (*place).close)) })
	}
	closing.Wait()
}
