package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"path/filepath"
	"time"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// ControlName is the benchmark of the control plane, which has no VMs.
const ControlName = "control"

const (
	// smallCatalog is the number of images that the large catalog is compared with.
	smallCatalog = 1000
	// upkeepSamples is how often a Raft snapshot and a collection are each timed.
	upkeepSamples = 3
	// warmUpRounds is how many times Calls sandboxes are created and deleted before the measurement.
	warmUpRounds = 8
)

// ControlSizes are the sizes of the benchmark of the control plane.
type ControlSizes struct {
	Hosts   int `json:"hosts"`
	Clients int `json:"clients"`
	// Images is the number of records in the large catalog, and Contents that of their different disks.
	Images   int `json:"images"`
	Contents int `json:"contents"`
	// Calls is the number of creates, and of deletes, in one sample. The floor makes as many commits as both.
	Calls int `json:"calls"`
}

// DefaultControlSizes are those of the published figures.
var DefaultControlSizes = ControlSizes{Hosts: 1000, Clients: 64, Images: 1_500_000, Contents: smallCatalog, Calls: 1280}

// control is the state of that benchmark.
type control struct {
	simulation
	ControlSizes
	floor *raftFloor
	// backup is of a cluster that has the hosts, and as many records of ended sandboxes as it keeps.
	backup bytes.Buffer
}

func measureControl(ctx context.Context, r *run) (err error) {
	c := &control{ControlSizes: r.Control}
	if r.Small {
		c.ControlSizes = ControlSizes{Hosts: 5, Clients: 4, Images: 3000, Contents: 10, Calls: 16}
	}
	if min(c.Hosts, c.Clients, c.Images, c.Contents) < 1 || c.Calls < c.Clients {
		return errors.New("the numbers of hosts, clients, images and contents must be positive, and that of calls at least that of clients")
	}
	r.report.Sizes, c.simulation = c.ControlSizes, simulation{run: r, hostCount: c.Hosts, clients: c.Clients}
	if c.floor, err = startRaftFloor(filepath.Join(r.dataDir, "floor"), c.Clients); err != nil {
		return fmt.Errorf("start the floor: %w", err)
	}
	defer c.floor.close()
	small, large := c.newNodeSet("small"), c.newNodeSet("large")
	defer small.stop()
	defer large.stop()
	if err := c.makeBackup(ctx, small, large); err != nil {
		return err
	}
	if err := c.restore(ctx, large, "large_", c.Images); err != nil {
		return err
	}
	if err := c.restore(ctx, small, "", smallCatalog); err != nil {
		return err
	}
	if err := c.alternate(ctx, "round", c.timeCluster(small, large, "", smallCatalog), c.timeCluster(large, small, "large_", c.Images), c.timeFloor); err != nil {
		return err
	}
	small.stop()
	large.hosts.mute(false)
	if err := large.awaitHosts(ctx); err != nil {
		return err
	}
	if err := c.measureUpkeep(ctx, large); err != nil {
		return large.withLogs(err)
	}

	for _, name := range []string{"create_rate", "large_create_rate"} {
		rates := c.report.series(name)
		rates.Values = rates.Values[1:] // the warm-up's
	}
	report, worse := &r.report, "create"
	if median(report.series("delete").Values) > median(report.series("create").Values) {
		worse = "delete"
	}
	report.compare("ratio", medianRatio, worse, "floor")
	report.compare("catalog_ratio", medianRatio, "large_create", "create")
	for _, figure := range [][2]string{
		{"creates_per_second", "create_rate"}, {"create_p99_ms", "large_create_p99"},
		{"snapshot_create_p99_ms", "snapshot_create_p99"}, {"collection_create_p99_ms", "collection_create_p99"},
		{"restart_ms", "restart"}, {"catch_up_ms", "large_catch_up"},
	} {
		report.addMedian(figure[0], figure[1])
	}
	report.addHighest("peak_memory_mib", "peak_memory")
	return nil
}

// makeBackup starts a first cluster and takes the backup that the two measured ones are restored from.
// It gives each of those its own copy of the hosts.
func (c *control) makeBackup(ctx context.Context, one, other *nodeSet) error {
	nodes := c.newNodeSet("first")
	defer nodes.stop()
	if err := nodes.start(ctx); err != nil {
		return err
	}
	var err error
	if one.hosts, err = nodes.addHosts(ctx); err != nil {
		return err
	}
	if _, err := c.createAndDelete(ctx, nodes.api, func() string { return "base" }, upTo(warmUpRounds*c.Calls)); err != nil {
		return nodes.withLogs(err)
	}
	if _, err = nodes.api.CreateBackup(ctx, &c.backup); err != nil {
		return err
	}
	one.hosts.mute(true)
	if other.hosts, err = one.hosts.clone(ctx); err == nil {
		other.hosts.mute(true)
	}
	return err
}

// restore starts three nodes that have that many images.
func (c *control) restore(ctx context.Context, nodes *nodeSet, prefix string, images int) error {
	c.say("restoring a cluster with %d images", images)
	r, w := io.Pipe()
	go func() {
		w.CloseWithError(nodes.hosts.addCatalog(w, bytes.NewReader(c.backup.Bytes()), images, c.Contents))
	}()
	_, err := controlplane.Restore(nodes.dirOf(0), r)
	if _ = r.Close(); err != nil {
		return err
	}
	if err := nodes.start(ctx); err != nil {
		return err
	}
	for range 2 {
		elapsed, err := nodes.join(ctx)
		if err != nil {
			return err
		}
		c.report.addTime(prefix+"catch_up", elapsed)
	}
	if err := nodes.awaitHosts(ctx); err != nil {
		return err
	}
	// A restored cluster refuses to collect until this.
	if _, err := nodes.api.ConfirmRestore(ctx); err != nil {
		return nodes.withLogs(err)
	}
	// This makes the leader connect to every host, as it would have in its first minutes.
	_, err = nodes.api.Collect(ctx)
	return nodes.withLogs(err)
}

// timeCluster times one cluster. It mutes the other's hosts, whose reports would take CPU from it.
func (c *control) timeCluster(nodes, other *nodeSet, prefix string, images int) trial {
	return func(ctx context.Context, keep record) error {
		other.hosts.mute(true)
		nodes.hosts.mute(false)
		time.Sleep(hostrpc.ReportInterval * 5 / 4)
		began := time.Now()
		took, err := c.createAndDelete(ctx, nodes.api, anyImage(images), upTo(c.Calls))
		if err != nil {
			return nodes.withLogs(err)
		}
		keep(prefix+"create", took.quantile(0, 0.5))
		keep(prefix+"delete", took.quantile(1, 0.5))
		keep(prefix+"create_p99", took.quantile(0, 0.99))
		c.report.add(prefix+"create_rate", "1/s", float64(len(took[0]))/time.Since(began).Seconds())
		return nil
	}
}

func (c *control) timeFloor(ctx context.Context, keep record) error {
	took, err := c.load(ctx, upTo(2*c.Calls), func(ctx context.Context, _ *string) error { return c.floor.commit(ctx) })
	if err == nil {
		keep("floor", took.quantile(0, 0.5))
		keep("floor_p99", took.quantile(0, 0.99))
	}
	return err
}

func anyImage(images int) func() string {
	return func() string { return catalogImage(rand.N(images)).String() }
}

// measureUpkeep times a Raft snapshot, a collection and a restart, which all take longer with a large state.
func (c *control) measureUpkeep(ctx context.Context, nodes *nodeSet) error {
	for _, task := range []struct {
		name string
		do   func() error
	}{
		{"snapshot", func() error { return nodes.api.Compact(ctx) }},
		{"collection", func() error { _, err := nodes.api.Collect(ctx); return err }},
	} {
		for range upkeepSamples {
			if err := c.createDuring(ctx, nodes.api, anyImage(c.Images), task.name, task.do); err != nil {
				return err
			}
		}
	}
	nodes.notePeakMemory()
	elapsed, err := nodes.restartLeader(ctx)
	if err != nil {
		return err
	}
	c.say("the leader was killed, and was a follower again after %.0f ms", milliseconds(elapsed))
	c.report.addTime("restart", elapsed)
	nodes.notePeakMemory()
	return nil
}
