// Package storage is the storage server: the process that serves storageapi, and guests' drives and memory.
package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storage/fusefs"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/lease"
	"github.com/warren-vm/warren/internal/filelock"
	"github.com/warren-vm/warren/internal/unixsocket"
)

// DefaultOutageLimit is the default of Config.OutageLimit.
const DefaultOutageLimit = time.Minute

// bootIDFile differs after each boot of the host.
var bootIDFile = "/proc/sys/kernel/random/boot_id"

// Config is the argument of Run.
type Config struct {
	// DataDir is the host's data directory, which hostd shares.
	DataDir string
	// OutageLimit is how long a read waits for a store that is down, before its slot faults.
	OutageLimit time.Duration
	// Block is the flag of that name. Empty is storageapi.Auto.
	Block  storageapi.Block
	Logger *slog.Logger
}

// Run serves until ctx ends, and then unmounts and returns nil. The socket accepts connections
// only once the mount is ready.
func Run(ctx context.Context, cfg Config) (err error) {
	if cfg.DataDir == "" {
		return errors.New("the storage server needs a data directory")
	}
	if cfg.OutageLimit < 0 {
		return fmt.Errorf("the store's outage limit is %v, and must be positive", cfg.OutageLimit)
	}
	if os.Geteuid() != 0 {
		return errors.New("the storage server must run as root, to mount its file system")
	}
	cfg.OutageLimit = cmp.Or(cfg.OutageLimit, DefaultOutageLimit)
	cfg.Block = cmp.Or(cfg.Block, storageapi.Auto)
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	if cfg.DataDir, err = filepath.Abs(cfg.DataDir); err != nil {
		return err
	}
	s := newServer(cfg)
	lock, err := lockDir(s.dir)
	if err != nil {
		return err
	}
	defer lock.Close()
	if s.devices, err = openDevices(cfg, lock); err != nil {
		return err
	}
	socket := filepath.Join(cfg.DataDir, storageapi.SocketName)
	if err := os.Remove(socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if s.fs, err = fusefs.Mount(filepath.Join(cfg.DataDir, storageapi.MountName), s.pacer.Foreground, cfg.Logger); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.close()) }()
	ln, err := unixsocket.Listen(socket)
	if err != nil {
		return err
	}
	defer os.Remove(socket)
	// This process outlives hostd, so it is the one that freezes VMs when hostd cannot.
	ctx, stop := context.WithCancel(ctx)
	var watchdog sync.WaitGroup
	defer watchdog.Wait()
	defer stop()
	watchdog.Go(func() { lease.Table(cfg.DataDir).Enforce(ctx, cfg.Logger) })
	watchdog.Go(func() { s.trimMemory(ctx) })
	return s.serve(ctx, ln)
}

// lockDir keeps other storage servers out of dir until the file is closed, or the process ends.
func lockDir(dir string) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(dir), 0o711); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	f, err := filelock.Create(filepath.Join(dir, "lock"))
	if errors.Is(err, filelock.ErrHeld) {
		return nil, fmt.Errorf("another storage server is running in %s", filepath.Dir(dir))
	}
	return f, err
}

func (s *server) serve(ctx context.Context, ln net.Listener) (err error) {
	calls, endCalls := context.WithCancel(context.WithoutCancel(ctx))
	defer endCalls()
	srv := &http.Server{
		Handler:           s.routes(),
		BaseContext:       func(net.Listener) context.Context { return calls },
		ReadHeaderTimeout: time.Minute,
		ErrorLog:          slog.NewLogLogger(s.cfg.Logger.Handler(), slog.LevelWarn),
	}
	served := make(chan struct{})
	var serveErr error
	go func() {
		defer close(served)
		serveErr = srv.Serve(ln)
	}()
	s.cfg.Logger.Info("The storage server is ready", "dir", s.cfg.DataDir)
	select {
	case <-ctx.Done():
	case <-s.fs.Done():
		err = errors.New("the storage server's file system was unmounted")
	case <-served:
		err = fmt.Errorf("serve the storage server's socket: %w", serveErr)
	}
	_ = srv.Close() // callers see a broken connection, as they would after a crash
	endCalls()
	<-served
	return err
}
