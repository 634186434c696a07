// Package simulation stands in for the hosts and the images of a large cluster, so that
// `warren bench control` can measure the control plane alone. It is no part of Warren's stable API.
package simulation

import (
	"context"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/internal/simhost"
	"github.com/warren-vm/warren/internal/hostrpc"
)

const parallelJoins = 16

// Hosts have no VMs, but join, report and answer over mutual TLS as hostd does.
type Hosts struct {
	dir    string
	store  *simhost.Store
	all    []*simhost.Host
	server atomic.Pointer[string]
}

// Join brings up n hosts at a node's cluster address, and keeps their identities in dir.
func Join(ctx context.Context, n int, dir, server, token string) (*Hosts, error) {
	return (&Hosts{dir: dir, store: &simhost.Store{}}).up(ctx, n, server, token)
}

// Twin brings up the same hosts again, with a copy of their store, for a second cluster that is
// restored from a backup of theirs.
func (hosts *Hosts) Twin(ctx context.Context) (*Hosts, error) {
	return (&Hosts{dir: hosts.dir, store: hosts.store.Clone()}).up(ctx, len(hosts.all), *hosts.server.Load(), "")
}

// ReportTo points the hosts at a node's cluster address.
func (hosts *Hosts) ReportTo(server string) { hosts.server.Store(&server) }

// Mute stops the hosts' reports, or lets them go on.
func (hosts *Hosts) Mute(muted bool) {
	for _, h := range hosts.all {
		h.Mute(muted)
	}
}

func (hosts *Hosts) up(ctx context.Context, n int, server, token string) (*Hosts, error) {
	hosts.ReportTo(server)
	var mu sync.Mutex
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(parallelJoins)
	began := time.Now()
	for i := range n {
		// This spreads the hosts' reports over their interval.
		time.Sleep(time.Until(began.Add(hostrpc.ReportInterval * time.Duration(i) / time.Duration(n))))
		g.Go(func() error {
			h, err := simhost.Join(ctx, simhost.Config{
				Dir: filepath.Join(hosts.dir, strconv.Itoa(i)), Server: func() string { return *hosts.server.Load() }, Token: token,
				Store: hosts.store, ReportInterval: hostrpc.ReportInterval,
			})
			if err == nil {
				mu.Lock()
				defer mu.Unlock()
				hosts.all = append(hosts.all, h)
			}
			return err
		})
	}
	if err := g.Wait(); err != nil {
		hosts.Close()
		return nil, err
	}
	return hosts, nil
}

// Close stops the hosts.
func (hosts *Hosts) Close() {
	for _, h := range hosts.all {
		h.Down()
	}
	hosts.all = nil
}
