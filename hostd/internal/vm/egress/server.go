package egress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/linux/netns"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/proxy"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/filelock"
	"github.com/warren-vm/warren/internal/unixsocket"
)

// server is the process.
type server struct {
	home    *os.File
	keys    *proxy.Keyring
	program string
	changed await.Signal

	mu     sync.Mutex
	guests map[GuestID]*guest
	// users counts, for each secret, the guests that name it.
	users map[hostrpc.SecretRef]int
	// version is that of the needs, and sets counts the calls of set.
	version, sets uint64
}

// Serve is the process of the host whose data directory is dir. It closes its standard output once it listens, and
// returns when hostd says so or ctx ends.
func Serve(ctx context.Context, dir string) (err error) {
	if err := keepMemoryOffDisk(); err != nil {
		return err
	}
	_ = os.WriteFile("/proc/self/comm", []byte("warren-egress"), 0) // for ps, which would show "exe"
	// Held by a bare descriptor, which nothing closes before the process's sockets.
	lock, err := filelock.Create(filepath.Join(dir, lockFile))
	if err != nil {
		return err
	}
	if _, err := unix.Dup(int(lock.Fd())); err != nil {
		return err
	}
	s := &server{guests: map[GuestID]*guest{}, users: map[hostrpc.SecretRef]int{}, version: 1}
	var errs [3]error
	s.home, errs[0] = netns.Current()
	s.keys, errs[1] = proxy.NewKeyring()
	s.program, errs[2] = program()
	if err := errors.Join(errs[:]...); err != nil {
		return err
	}
	socket := filepath.Join(dir, socketFile)
	if err := os.Remove(socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	listener, err := unixsocket.Listen(socket)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	_ = os.Stdout.Close()
	err = (&http.Server{Handler: s.routes(stop)}).Serve(listener) // only root can connect

	s.mu.Lock() // for good
	for _, g := range s.guests {
		g.close()
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

// keepMemoryOffDisk keeps secrets out of core dumps, swap and logs.
func keepMemoryOffDisk() error {
	log.SetOutput(io.Discard) // net/http's client quotes there what a server sent
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return fmt.Errorf("turn off core dumps: %w", err)
	}
	// The runtime could not give locked pages back, so they are locked only where there is swap.
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil || info.Totalswap == 0 {
		return err
	}
	if err := unix.Mlockall(unix.MCL_CURRENT | unix.MCL_FUTURE | unix.MCL_ONFAULT); err != nil {
		return fmt.Errorf("keep secrets out of the host's swap: %w", err)
	}
	return nil
}

// self is the running program, even after an upgrade has replaced its file.
const self = "/proc/self/exe"

func program() (string, error) {
	info, err := os.Stat(self)
	if err != nil {
		return "", err
	}
	stat := info.Sys().(*syscall.Stat_t)
	return fmt.Sprint(stat.Dev, " ", stat.Ino), nil
}

func (s *server) routes(stop func()) http.Handler {
	mux := http.NewServeMux()
	handle(s, mux, getStatus, func(rpc.Empty) (status, error) {
		return status{Program: s.program, Guests: slices.Collect(maps.Keys(s.guests))}, nil
	})
	handle(s, mux, getLog, func(id GuestID) ([]hostrpc.EgressLine, error) {
		if g := s.guests[id]; g != nil {
			return g.log.Lines(), nil
		}
		return nil, rpc.Errorf(rpc.NotFound, "the egress proxy does not have the sandbox")
	})
	handle(s, mux, exit, func(rpc.Empty) (rpc.Empty, error) { stop(); return rpc.Empty{}, nil })
	handle(s, mux, setGuest, func(req setRequest) (rpc.Empty, error) { return rpc.Empty{}, s.set(req) })
	handle(s, mux, removeGuest, func(id GuestID) (rpc.Empty, error) {
		if g := s.guests[id]; g != nil {
			g.close()
			delete(s.guests, id)
			s.countUsers(g.secrets, nil)
		}
		return rpc.Empty{}, nil
	})
	handle(s, mux, giveSecrets, func(list hostrpc.SecretList) (rpc.Empty, error) {
		for _, secret := range list.Secrets {
			if s.users[secret.SecretRef] > 0 {
				s.keys.SetSecret(secret)
			}
		}
		return rpc.Empty{}, nil
	})
	handle(s, mux, giveCertificate, func(c hostrpc.ProxyCertificate) (rpc.Empty, error) { return rpc.Empty{}, s.keys.SetCertificate(c) })
	awaitNeeds.Handle(mux, func(ctx context.Context, known uint64) (needs, error) {
		for {
			changed := s.changed.Next()
			if n, ok := s.needsAfter(known); ok {
				return n, nil
			}
			select {
			case <-changed:
			case <-ctx.Done():
				return needs{}, ctx.Err()
			}
		}
	})
	return mux
}

// handle serves a method under the server's lock, which no guest's traffic takes.
func handle[Req, Resp any](s *server, mux *http.ServeMux, m rpc.Method[Req, Resp], f func(Req) (Resp, error)) {
	m.Handle(mux, func(_ context.Context, req Req) (Resp, error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		return f(req)
	})
}

func (s *server) set(req setRequest) (err error) {
	g := s.guests[req.ID]
	if g == nil {
		if g, err = openGuest(req); err != nil {
			return err
		}
		s.guests[req.ID] = g
	}
	if err := g.apply(req.Spec, s.home, s.keys); err != nil {
		return err
	}
	before := g.secrets
	s.sets++
	g.sandbox, g.setAt, g.secrets, g.authority = req.Sandbox, s.sets, nil, nil
	if f := req.Egress.Forwarding; f != nil {
		for _, name := range f.SecretNames() {
			g.secrets = append(g.secrets, hostrpc.SecretRef{Team: f.Team, Name: name})
		}
		g.authority = f.Authority
	}
	if s.countUsers(before, g.secrets); len(g.authority) > 0 && s.keys.NeedsCertificate(g.authority) {
		s.announce()
	}
	return nil
}

// countUsers follows a change of one guest's secrets, and forgets the values that no guest names any more.
func (s *server) countUsers(before, after []hostrpc.SecretRef) {
	for _, ref := range after {
		s.users[ref]++
	}
	for _, ref := range before {
		if s.users[ref]--; s.users[ref] == 0 {
			delete(s.users, ref)
			s.keys.Forget(ref)
		}
	}
	// A missing secret is asked for in the name of a sandbox, and which one has changed.
	if slices.ContainsFunc(slices.Concat(before, after), func(ref hostrpc.SecretRef) bool { return s.users[ref] > 0 && s.keys.Revision(ref) == "" }) {
		s.announce()
	}
}

func (s *server) announce() {
	s.version++
	s.changed.Raise()
}

func (s *server) needsAfter(known uint64) (n needs, changed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.version == known {
		return n, false
	}
	n.Version = s.version
	latest, oldest := map[hostrpc.SecretRef]*guest{}, map[hostrpc.SecretRef]*guest{}
	for _, g := range s.guests {
		for _, ref := range g.secrets {
			if other := latest[ref]; other == nil || other.setAt < g.setAt {
				latest[ref] = g
			}
			if other := oldest[ref]; other == nil || other.setAt > g.setAt {
				oldest[ref] = g
			}
		}
		if n.Key == nil && len(g.authority) > 0 && s.keys.NeedsCertificate(g.authority) {
			n.Key = new(s.keys.Key())
		}
	}
	for ref, g := range latest {
		n.Secrets = append(n.Secrets, hostrpc.WantedSecret{SecretRef: ref, Sandbox: g.sandbox, Oldest: oldest[ref].sandbox, Revision: s.keys.Revision(ref)})
	}
	return n, true
}
