package controlplane

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/monitor"
)

const (
	// readyWait is how long a probe waits for the node to catch up.
	readyWait = time.Second
	// maxTeamLabels bounds the teams that have metrics of their own.
	maxTeamLabels = 200
)

// watched is a node as its metrics and probes see it. They answer from before it has read its state.
type watched struct {
	registry *prometheus.Registry
	// address is that of their listener, if there is one.
	address string
	// serving is nil until the node serves.
	serving atomic.Pointer[node]
}

func watch(address string) (_ *watched, stop func(), err error) {
	w := &watched{registry: monitor.NewRegistry()}
	w.registry.MustRegister(monitor.Samples(func(emit monitor.Emit) {
		if n := w.serving.Load(); n != nil {
			n.sample(emit)
		}
	}))
	w.address, stop, err = monitor.Listen(address, w.registry, w.ready)
	return w, stop, err
}

// ready says why the node should get no requests.
func (w *watched) ready(ctx context.Context) error {
	n := w.serving.Load()
	if n == nil || n.stopping.Load() {
		return errors.New("the node is starting or stopping")
	}
	if self, _ := n.raft.Member(n.raft.ID); !self.Voter {
		return errors.New("the node is not a voting member of the cluster")
	}
	ctx, cancel := context.WithTimeout(ctx, readyWait)
	defer cancel()
	if err := n.catchUp(ctx); err != nil {
		return fmt.Errorf("the node has no leader, or is behind it: %w", err)
	}
	return nil
}

// sample leaves what concerns the whole cluster to the leader, so that a sum over nodes is right.
func (n *node) sample(emit monitor.Emit) {
	l, _ := n.leading()
	emit("warren_raft_leader", "Whether this node leads.", monitor.Bool(l != nil))
	emit("warren_raft_has_leader", "Whether this node knows of a leader.", monitor.Bool(n.raft.Leader().ID != ""))
	emit("warren_raft_term", "The Raft term, which each election raises.", float64(n.raft.Term()))
	emit("warren_raft_applied_index", "The last command in this node's replica.", float64(n.raft.Applied()))
	n.sampleRecords(emit)
	if l == nil {
		return
	}
	emit("warren_raft_members", "Nodes in the cluster.", float64(len(n.raft.Members())))

	view := n.store.View()
	emit("warren_images", "Images that were used by name.", float64(view.Images().Count()))
	var builds, undurable, warm, wanted float64
	for range view.Templates().Building() {
		builds++
	}
	emit("warren_builds", "Builds that run or wait.", builds)
	for p := range view.Pools().All() {
		warm, wanted = warm+float64(view.Count(p, state.Warm)), wanted+float64(p.Warm)
	}
	emit("warren_pool_warm_sandboxes", "Warm sandboxes of all pools.", warm)
	emit("warren_pool_wanted_sandboxes", "Warm sandboxes that the pools ask for.", wanted)

	hosts := map[string]float64{"ready": 0, "faulty": 0, "silent": 0}
	for h := range view.Hosts().All() {
		switch s := n.fleet.Status(h.ID); {
		case s.Ready():
			hosts["ready"]++
		case s.Up():
			hosts["faulty"]++
		default:
			hosts["silent"]++
		}
		for range view.CapturesHeldBy(h.ID) {
			undurable++
		}
	}
	for status, count := range hosts {
		emit("warren_hosts", "Hosts, by what their reports say.", count, "status", status)
	}
	emit("warren_captures_not_durable", "Captures whose only copy is on a host.", undurable)
	sampleTeams(view, emit)
}

func sampleTeams(view state.View, emit monitor.Emit) {
	each := func(u state.Usage, f func(resource string, n int)) {
		f("sandboxes", u.Sandboxes)
		f("cpu_count", u.CPUs)
		f("memory_mb", u.MemoryMiB)
		f("paused_sandboxes", u.Paused)
		f("snapshots", u.Snapshots)
		f("templates", u.Templates)
		f("disk_mb", u.DiskMiB)
	}
	var total state.Usage
	labelled := 0
	for t := range view.Teams().All() {
		usage := view.Teams().Usage(t.Name)
		total = total.Plus(1, usage)
		if labelled++; labelled > maxTeamLabels {
			continue
		}
		each(usage, func(resource string, n int) {
			emit("warren_team_usage", "What a team has.", float64(n), "team", t.Name, "resource", resource)
		})
		each(t.Quota, func(resource string, n int) {
			if n > 0 {
				emit("warren_team_quota", "What a team may have.", float64(n), "team", t.Name, "resource", resource)
			}
		})
	}
	each(total, func(resource string, n int) {
		emit("warren_usage", "What all teams have.", float64(n), "resource", resource)
	})
}

// Compact implements api.Cluster.
func (n *node) Compact() error { return n.raft.Compact() }
