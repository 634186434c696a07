// Package simulation stands in for the hosts and the images of a large cluster, so that
// `warren bench control` can measure the control plane alone. It is no part of Warren's stable API.
package simulation

import (
	"context"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/internal/simhost"
	"github.com/warren-vm/warren/internal/hostrpc"
)

const parallelJoins = 16

// Hosts have no VMs, but join, report and answer over mutual TLS as hostd does.
type Hosts struct {
	store simhost.Store
	all   []*simhost.Host
}

// Join brings up n hosts, whose identities it keeps in dir. server returns the present cluster
// address of the control plane.
func Join(ctx context.Context, n int, dir, token string, server func() string) (*Hosts, error) {
	hosts := &Hosts{}
	var mu sync.Mutex
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(parallelJoins)
	began := time.Now()
	for i := range n {
		// This spreads the hosts' reports over their interval.
		time.Sleep(time.Until(began.Add(hostrpc.ReportInterval * time.Duration(i) / time.Duration(n))))
		g.Go(func() error {
			h, err := simhost.Join(ctx, simhost.Config{
				Dir: filepath.Join(dir, strconv.Itoa(i)), Server: server, Token: token, Store: &hosts.store, ReportInterval: hostrpc.ReportInterval,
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
}
