package daemon

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/monitor"
)

const (
	// readyFor is how long an accepted report keeps the host ready.
	readyFor = 10 * hostrpc.ReportInterval
	// statsTimeout is how long a scrape waits for the storage server.
	statsTimeout = 2 * time.Second
)

// monitoring holds what the metrics and the readiness probe need. Both are served before the host has joined.
type monitoring struct {
	metrics *prometheus.Registry
	// reported is when the control plane last accepted a report. Until it is set, the daemon's
	// other fields are not to be read.
	reported atomic.Pointer[time.Time]
}

func (d *daemon) watch() (stop func(), err error) {
	d.metrics = monitor.NewRegistry()
	d.metrics.MustRegister(monitor.Samples(d.sample))
	address, stop, err := monitor.Listen(d.cfg.MetricsListen, d.metrics, d.ready)
	if address != "" {
		d.cfg.Logger.Info("serving metrics", "address", address)
	}
	return stop, err
}

// ready returns why the host can take no sandboxes, or nil.
func (d *daemon) ready(context.Context) error {
	switch reported := d.reported.Load(); {
	case reported == nil:
		return errors.New("the control plane has not accepted a report yet")
	case d.storage.status.Load() == nil:
		return errNoStorage
	case time.Since(*reported) > readyFor:
		return errors.New("the control plane has accepted no report since " + reported.UTC().Format(time.RFC3339))
	}
	return nil
}

func (d *daemon) sample(emit monitor.Emit) {
	ctx, cancel := context.WithTimeout(context.Background(), statsTimeout)
	defer cancel()
	emit("warren_host_ready", "Whether this host can start sandboxes and reaches the control plane.", monitor.Bool(d.ready(ctx) == nil))
	reported := d.reported.Load()
	if reported == nil {
		return
	}
	emit("warren_host_last_report_timestamp_seconds", "When the control plane last accepted a report.", float64(reported.Unix()))
	running := 0
	for _, vm := range d.sandboxes.Statuses() {
		if vm.End == nil {
			running++
		}
	}
	memory := d.sandboxes.Memory()
	emit("warren_host_vms", "Sandboxes that run here, warm ones included.", float64(running))
	emit("warren_host_max_vms", "The most sandboxes that may run here.", float64(d.cfg.MaxSandboxes))
	emit("warren_host_memory_bytes", "The memory that sandboxes are allowed.", float64(memory.Limit))
	emit("warren_host_memory_available_bytes", "What is left of it.", float64(memory.Available))
	emit("warren_host_memory_used_bytes", "The VMs' memory that the kernel cannot reclaim.", float64(memory.Used))
	emit("warren_host_memory_committed_bytes", "The memory that the sandboxes are configured with.", float64(memory.Committed))
	emit("warren_host_memory_max_committed_bytes", "The most that they may be configured with.", float64(memory.MaxCommitted))
	emit("warren_host_memory_pressure", "0 normal, 1 reclaiming, 2 refusing, 3 pausing, 4 freezing.", float64(memory.Level))

	status, err := storageapi.Watch.Call(ctx, d.storage.client, storageapi.WatchRequest{})
	if emit("warren_host_volume_server_up", "Whether the storage server answers.", monitor.Bool(err == nil)); err != nil {
		return
	}
	s := status.Stats
	emit("warren_host_store_fetched_bytes_total", "Bytes read from the store and from registries.", float64(s.FetchedBytes))
	emit("warren_host_store_uploaded_bytes_total", "Bytes written to the store.", float64(s.UploadedBytes))
	emit("warren_host_cache_bytes", "Size of the cached chunks.", float64(s.CacheBytes))
	emit("warren_host_pending_bytes", "Size, before compression, of the data that is only on this host.", float64(s.PendingBytes))
	emit("warren_host_disk_bytes", "Size of the file system that the storage server's files are on.", float64(s.Disk.Bytes))
	emit("warren_host_disk_available_bytes", "What is left of it.", float64(s.Disk.AvailableBytes))
	emit("warren_host_disk_pressure", "0 normal, 1 moving, 2 refusing, 3 holding, 4 full.", float64(s.Disk.Level))
	emit("warren_host_disk_moved_bytes_total", "Size, before compression, of what was moved to the store for lack of room.", float64(s.Disk.MovedBytes))
	emit("warren_host_disk_held_writers", "Sandboxes, builds and conversions whose writes wait for room.", float64(s.Disk.Held))
	emit("warren_host_volume_server_goroutines", "Goroutines of the storage server.", float64(s.Goroutines))
	emit("warren_host_compactions_total", "Compactions of chains of layers.", float64(s.Merges))
}
