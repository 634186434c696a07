package images

import (
	"cmp"
	"context"
	"slices"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
)

// takeHost waits for a host that is fit for work, and returns the one with the fewest pulls for each
// CPU. The caller's pull counts there until release.
func (o *Owner) takeHost(ctx context.Context) (_ fleet.Status, release func(), _ error) {
	for {
		changed := o.term.Fleet.Changed()
		if hosts, err := o.term.Fleet.Fittest(ctx, fleet.NeedAny(nil)); err == nil {
			host := o.addPull(hosts)
			return host, func() { o.endPull(host.ID) }, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return fleet.Status{}, nil, ctx.Err()
		}
	}
}

// addPull chooses and counts in one step, so that a burst spreads. Among equals it takes the first.
func (o *Owner) addPull(hosts []fleet.Status) fleet.Status {
	o.mu.Lock()
	defer o.mu.Unlock()
	load := func(h fleet.Status) float64 { return float64(o.pulls[h.ID]) / float64(max(h.CPUs, 1)) }
	host := slices.MinFunc(hosts, func(a, b fleet.Status) int { return cmp.Compare(load(a), load(b)) })
	o.pulls[host.ID]++
	return host
}

func (o *Owner) endPull(host string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.pulls[host]--; o.pulls[host] == 0 {
		delete(o.pulls, host)
	}
}
