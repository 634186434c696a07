package bench

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// This file watches the fleet's nodes through their metrics.

// Names of metrics, with their labels.
const (
	readyHosts   = `warren_hosts{status="ready"}`
	notDurable   = "warren_captures_not_durable"
	garbageCount = "go_gc_duration_seconds_count"
)

// scrapeInterval spaces the scrapes of a wait, whose CPU counts as the leader's.
const scrapeInterval = 400 * time.Millisecond

// metrics holds one scrape, by name and labels.
type metrics map[string]float64

func (m metrics) holdings() holdings {
	return holdings{int(m[`warren_usage{resource="sandboxes"}`]), int(m[`warren_usage{resource="paused_sandboxes"}`]), int(m["warren_images"])}
}

func (n *nodeProcess) metrics(ctx context.Context) (metrics, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+n.at.Metrics+"/metrics", nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Accept-Encoding", "identity")
	res, err := http.DefaultClient.Do(req)
	if err != nil {
		return nil, err
	}
	defer res.Body.Close()
	if res.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("read a node's metrics: %s", res.Status)
	}
	m, lines := metrics{}, bufio.NewScanner(res.Body)
	for lines.Scan() {
		line := lines.Text()
		if space := strings.LastIndexByte(line, ' '); space > 0 && line[0] != '#' {
			if m[line[:space]], err = strconv.ParseFloat(line[space+1:], 64); err != nil {
				return nil, fmt.Errorf("read a node's metrics: %w", err)
			}
		}
	}
	return m, lines.Err()
}

// spreadHosts has an equal share of the hosts report to each node.
func (s *nodeSet) spreadHosts() {
	var servers []string
	for _, n := range s.all {
		servers = append(servers, n.at.Cluster)
	}
	s.hosts.reportTo(servers...)
}

// vms counts the VMs that the hosts have.
func (hosts *simulatedHosts) vms() (total int) {
	for _, h := range hosts.all {
		vms, _ := h.Holdings()
		total += vms
	}
	return total
}

// findLeader waits until a node leads, and points the clients at it.
func (f *fleet) findLeader(ctx context.Context) (err error) {
	if err := f.nodes.await(ctx, "a node leads", func() bool {
		for _, n := range f.nodes.all {
			if m, _ := n.metrics(ctx); m["warren_raft_leader"] == 1 {
				f.leader, f.term = n, m["warren_raft_term"]
				return true
			}
		}
		return false
	}); err != nil {
		return err
	}
	f.nodes.api, err = f.nodes.clientOf(f.leader)
	return err
}

// follower returns a node that does not lead.
func (f *fleet) follower() *nodeProcess {
	if f.nodes.all[0] != f.leader {
		return f.nodes.all[0]
	}
	return f.nodes.all[1]
}

// awaitLeader waits until the leader's metrics pass a check. It fails if another node takes over.
func (f *fleet) awaitLeader(ctx context.Context, what string, holds func(metrics) bool) error {
	var deposed bool
	err := f.nodes.await(ctx, what, func() bool {
		m, err := f.leader.metrics(ctx)
		if deposed = err == nil && m["warren_raft_term"] != f.term; deposed || err == nil && holds(m) {
			return true
		}
		time.Sleep(scrapeInterval - nodePoll)
		return false
	})
	if deposed {
		return fmt.Errorf("wait until %s: an election happened by itself", what)
	}
	return err
}

// awaitTakeover waits until a new leader has heard from every host.
func (f *fleet) awaitTakeover(ctx context.Context) error {
	return f.awaitLeader(ctx, "the new leader has heard from all hosts", func(m metrics) bool { return int(m[readyHosts]) == f.Hosts })
}
