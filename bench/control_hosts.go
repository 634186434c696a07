package bench

import (
	"context"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

const parallelJoins = 16

// simulatedHosts have no VMs, but join, report and answer over mutual TLS as hostd does.
type simulatedHosts struct {
	dir    string
	store  *simhost.Store
	all    []*simhost.Host
	server atomic.Pointer[string]
}

// joinHosts brings up n hosts at a node's cluster address, and keeps their identities in dir.
func joinHosts(ctx context.Context, n int, dir, server, token string) (*simulatedHosts, error) {
	return (&simulatedHosts{dir: dir, store: &simhost.Store{}}).up(ctx, n, server, token)
}

// clone brings up the same hosts again, with a copy of their store, for a second cluster that is
// restored from a backup of theirs.
func (hosts *simulatedHosts) clone(ctx context.Context) (*simulatedHosts, error) {
	return (&simulatedHosts{dir: hosts.dir, store: hosts.store.Clone()}).up(ctx, len(hosts.all), *hosts.server.Load(), "")
}

// reportTo points the hosts at a node's cluster address.
func (hosts *simulatedHosts) reportTo(server string) { hosts.server.Store(&server) }

// mute stops the hosts' reports, or lets them go on.
func (hosts *simulatedHosts) mute(muted bool) {
	for _, h := range hosts.all {
		h.Mute(muted)
	}
}

func (hosts *simulatedHosts) up(ctx context.Context, n int, server, token string) (*simulatedHosts, error) {
	hosts.reportTo(server)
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
		hosts.close()
		return nil, err
	}
	return hosts, nil
}

// close stops the hosts.
func (hosts *simulatedHosts) close() {
	for _, h := range hosts.all {
		h.Down()
	}
	hosts.all = nil
}
