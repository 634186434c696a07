// Package dev runs a whole Warren on one machine: the control plane, hostd and the storage server,
// as child processes that it restarts when they die.
//
// The data directory holds server/, host/, store/, logs/, a lock, and pids.json, which names the
// children. Further nodes and hosts have server2/, host2/ and so on.
package dev

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/flagenv"
)

// Config describes the cluster.
type Config struct {
	DataDir string
	// Listen is the API's address. Port 0 picks a free one.
	Listen string
	// Nodes and Hosts default to as many as DataDir has, or one.
	Nodes, Hosts int
	// Store defaults to a directory inside DataDir.
	Store string
	// ImageMemoryMB, unless it is 0, is the nodes' --image-memory-mb.
	ImageMemoryMB int
	// HostFlags are further flags of hostd, by name.
	HostFlags map[string]string
	// Warren and Hostd are the programs to run. They default to this one and to FindHostd's.
	Warren, Hostd string
	// Log receives the supervisor's messages and a copy of the children's. Nil discards them.
	Log io.Writer
}

// Cluster is a running Warren. Call Close.
type Cluster struct {
	// Access is how to reach it. Client does so for the API, and HTTP for the gateway.
	Access Access
	Client *client.Client
	HTTP   *http.Client

	cfg  Config
	log  *slog.Logger
	lock *os.File

	servers []*child
	hosts   []host
	// failed receives the error of each child that gave up.
	failed chan error

	mu    sync.Mutex
	ready bool
	pids  map[string]int
}

// Start launches the children, and returns once the API listens. WaitReady waits for the rest.
func Start(ctx context.Context, cfg Config) (*Cluster, error) {
	if err := cfg.complete(); err != nil {
		return nil, err
	}
	lock, err := lockDir(cfg.DataDir)
	if err != nil {
		return nil, err
	}
	c := &Cluster{cfg: cfg, lock: lock, failed: make(chan error, cfg.Nodes+2*cfg.Hosts), pids: map[string]int{}}
	c.log = slog.New(slog.NewTextHandler(prefixed{cfg.Log, "dev"}, nil))
	if err := awaitOrphans(ctx, cfg.DataDir); err != nil {
		return nil, errors.Join(err, unlockDir(lock))
	}
	if err := c.launch(ctx); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (cfg *Config) complete() (err error) {
	if err := supported(); err != nil {
		return err
	}
	if cfg.DataDir == "" {
		return errors.New("the data directory has no name")
	}
	if _, _, err := net.SplitHostPort(cfg.Listen); err != nil {
		return fmt.Errorf("listen on %q: want an address such as 127.0.0.1:8000", cfg.Listen)
	}
	if cfg.DataDir, err = filepath.Abs(cfg.DataDir); err != nil {
		return err
	}
	if cfg.Nodes, err = count("nodes", cfg.Nodes, serverDir(cfg.DataDir)); err != nil {
		return err
	}
	if cfg.Hosts, err = count("hosts", cfg.Hosts, HostDir(cfg.DataDir)); err != nil {
		return err
	}
	if cfg.Log == nil {
		cfg.Log = io.Discard
	}
	cfg.Log = &lockedWriter{w: cfg.Log}
	if cfg.Warren == "" {
		if cfg.Warren, err = os.Executable(); err != nil {
			return err
		}
	}
	if cfg.Hostd == "" {
		cfg.Hostd, err = FindHostd()
	}
	return err
}

// FlagArgs spells flags as a command line.
func FlagArgs(flags map[string]string) []string {
	var args []string
	for _, name := range slices.Sorted(maps.Keys(flags)) {
		args = append(args, "--"+name+"="+flags[name])
	}
	return args
}

// childEnv is the environment without the variables of the flags that wire the children together.
func childEnv() []string {
	wiring := []string{"data-dir", "listen", "cluster-listen", "cluster-advertise", "advertise", "server", "join", "join-token-file", "endpoint", "api-key"}
	return slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.ContainsFunc(wiring, func(flag string) bool { return flagenv.Name(flag) == name })
	})
}

// WaitReady returns once the template "base" can start. Until then, a child that exits is an error.
func (c *Cluster) WaitReady(ctx context.Context) error {
	var reason string
	err := c.await(ctx, func() (bool, error) {
		probe, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		err := c.Client.Health(probe)
		if err == nil && c.cfg.Nodes+c.cfg.Hosts > 2 {
			err = c.checkMembersReady(probe)
		}
		if errors.Is(err, client.ErrUnavailable) && err.Error() != reason {
			reason = err.Error()
			c.log.Info("not ready yet", "reason", reason)
		}
		return err == nil, nil
	})
	if err != nil {
		if ctx.Err() != nil && reason != "" {
			return fmt.Errorf("%w: %s", err, reason)
		}
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	select {
	case err := <-c.failed:
		return err
	default:
		c.ready = true
		return nil
	}
}

// await repeats check until it is done, a child gives up, or ctx ends.
func (c *Cluster) await(ctx context.Context, check func() (done bool, err error)) error {
	for {
		began := time.Now()
		if done, err := check(); done {
			return err
		}
		select {
		case err := <-c.failed:
			return err
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(await.PollInterval(time.Since(began))):
		}
	}
}

// giveUp reports a child's failure to the start-up, and returns false if that is already over.
func (c *Cluster) giveUp(err error) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.ready {
		c.failed <- err
	}
	return !c.ready
}

// PauseAll pauses the running sandboxes, so that Close does not end them.
func (c *Cluster) PauseAll(ctx context.Context) error {
	const attempts = 10 // enough for a child that has just died to come back
	for attempt := 1; ; attempt++ {
		result, err := c.Client.PauseAll(ctx, client.PauseAllRequest{Quick: true})
		if result.Paused > 0 {
			c.log.Info("paused the running sandboxes", "count", result.Paused)
		}
		for _, id := range slices.Sorted(maps.Keys(result.Failed)) {
			err = errors.Join(err, fmt.Errorf("sandbox %s: %s", id, result.Failed[id]))
		}
		if err == nil {
			return nil
		}
		if attempt >= attempts || !await.Sleep(ctx, time.Second) {
			return fmt.Errorf("pause the running sandboxes: %w", err)
		}
	}
}

// Close ends every VM and every child, and unlocks the data directory.
func (c *Cluster) Close() error {
	if c.HTTP != nil {
		c.HTTP.CloseIdleConnections()
	}
	var errs []error
	for _, h := range c.hosts {
		// hostd needs the others while it cleans up.
		errs = append(errs, h.hostd.stop(), h.volumes.stop(), unmount(filepath.Join(h.dir, "mnt")))
	}
	for _, server := range slices.Backward(c.servers) {
		errs = append(errs, server.stop())
	}
	if err := os.Remove(filepath.Join(c.cfg.DataDir, pidsFile)); !errors.Is(err, os.ErrNotExist) {
		errs = append(errs, err)
	}
	return errors.Join(append(errs, unlockDir(c.lock))...)
}
