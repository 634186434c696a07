package daemon

import (
	"context"
	"maps"
	"net/http"
	"os"
	"runtime"
	"slices"
	"time"

	"github.com/warren-vm/warren/hostd/internal/build"
	"github.com/warren-vm/warren/hostd/internal/sandbox/pressure"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// reportGap is the least time between two reports, however often something changes.
const reportGap = 20 * time.Millisecond

func (d *daemon) reportSoon() { await.Nudge(d.changed) }

// report tells the control plane what the host has, until ctx ends or the host is removed.
func (d *daemon) report(ctx context.Context) error {
	for ctx.Err() == nil {
		if err := retry(ctx, d.cfg.Logger, "the control plane", hostrpc.IsRemoved, func() error {
			renew := d.sandboxes.Renewal()
			report, answer := d.link.reporter.Changes(d.snapshot())
			reply, err := hostrpc.SendReport.Call(ctx, d.link.client, report)
			if err == nil {
				if answer(&reply) {
					d.reportSoon()
				}
				renew(reply)
				d.reported.Store(new(time.Now()))
			}
			return err
		}); err != nil {
			return err
		}
		gap := time.After(reportGap)
		select {
		case <-d.changed:
			<-gap
		case <-time.After(hostrpc.ReportInterval):
		case <-ctx.Done():
		}
	}
	return nil
}

// serveTraffic passes a request to its guest, unless the sandbox may have been deleted meanwhile.
func (d *daemon) serveTraffic(w http.ResponseWriter, r *http.Request) {
	if d.link.reporter.Admit(w, r, d.reportSoon) {
		d.sandboxes.ServeHTTP(w, r)
	}
}

func (d *daemon) snapshot() hostrpc.Report {
	r := hostrpc.Report{
		Address: d.address, Class: d.host.Class, Labels: d.maker.Driver.Traits().Enforces.AddLabels(d.cfg.Labels), Site: d.volumes.DirID,
		CPUs: runtime.NumCPU(), MaxVMs: d.cfg.MaxSandboxes, EgressProxy: true,
		VMs: d.sandboxes.Statuses(), Waiting: d.slots.Waiting(), OtherClasses: slices.Collect(maps.Keys(d.maker.OtherDrivers)),
	}
	r.Hostname, _ = os.Hostname()
	memory := d.sandboxes.Memory()
	r.MemoryMiB, r.MemoryAvailableMiB, r.MemoryShort = int(memory.Limit>>20), int(memory.Available>>20), memory.Level >= pressure.Refusing
	r.CommittedMiB, r.MaxCommittedMiB = int(memory.Committed>>20), int(memory.MaxCommitted>>20)
	status := d.storage.status.Load()
	if status == nil {
		r.Fault = errNoStorage.Error()
		return r
	}
	disk := status.Stats.Disk
	r.DiskMiB, r.DiskAvailableMiB, r.DiskShort = int(disk.Bytes>>20), int(disk.AvailableBytes>>20), disk.Level >= storageapi.DiskRefusing
	if r.Store = status.Store; r.Store.Location != "" { // a storage server that names no store cannot keep volumes in it
		r.Volumes = d.volumes.Report()
	}
	for _, c := range status.Captures {
		if !build.Private(c.ID) {
			r.Captures = append(r.Captures, c)
		}
	}
	return r
}
