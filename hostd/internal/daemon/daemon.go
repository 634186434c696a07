// Package daemon is hostd's process: it puts the parts together, serves the control plane and
// reports to it.
package daemon

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/build"
	"github.com/warren-vm/warren/hostd/internal/image"
	"github.com/warren-vm/warren/hostd/internal/sandbox"
	"github.com/warren-vm/warren/hostd/internal/sandbox/pressure"
	"github.com/warren-vm/warren/hostd/internal/setup/hostcheck"
	"github.com/warren-vm/warren/hostd/internal/setup/platform"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/block"
	"github.com/warren-vm/warren/hostd/internal/vm/cgroup"
	"github.com/warren-vm/warren/hostd/internal/vm/egress"
	"github.com/warren-vm/warren/hostd/internal/vm/lease"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/hostd/internal/vm/network"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/hostd/internal/volume"
	"github.com/warren-vm/warren/hostd/internal/volume/volumelink"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/filelock"
	"github.com/warren-vm/warren/internal/pki"
)

// ErrStopVMs makes Run end every VM and undo its changes to the host, when it is the cause of the
// end of Run's context. Otherwise the VMs run on, for the next Run.
var ErrStopVMs = errors.New("stop every VM")

var errDataDirInUse = errors.New("another hostd is using")

type daemon struct {
	cfg      Config
	platform platform.Platform
	identity *pki.Identity
	link     *link
	address  string

	storage   *storageLink
	egress    *egress.Client
	maker     *slot.Maker
	slots     *slot.Pool
	host      *microvm.Host
	builder   *build.Builder
	images    *image.Converter
	sandboxes *sandbox.Manager
	volumes   *volume.Server

	monitoring

	changed chan struct{} // asks for a report now
	calls   sync.RWMutex  // read-locked through each call of the control plane
	pausing sync.Mutex    // held through a pause of all sandboxes
}

// Run serves until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	if err := cfg.complete(); err != nil {
		return err
	}
	d := &daemon{cfg: cfg, changed: make(chan struct{}, 1)}
	var err error
	if d.platform, err = platform.Load(ctx, cfg.Options); err != nil {
		return err
	}
	lock, err := d.lockDataDir()
	if err != nil {
		return err
	}
	defer lock.Close()
	listener, err := net.Listen("tcp", cfg.Listen)
	if err != nil {
		return err
	}
	defer listener.Close()
	local, err := listenForPause(d.cfg.DataDir)
	if err != nil {
		return err
	}
	defer local.Close()
	stopWatching, err := d.watch()
	if err != nil {
		return err
	}
	defer stopWatching()

	if err := d.open(ctx, listener.Addr().(*net.TCPAddr)); err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	class := d.platform.Driver.Class()
	if class.Accelerator != "kvm" {
		cfg.Logger.Warn("guests run under software emulation, which is slow and is not a security boundary")
	}
	if why := d.platform.Driver.Traits().SlowCaptures; why != nil {
		cfg.Logger.Warn("captures are slower than they could be", "reason", why)
	}
	cfg.Logger.Info("hostd is ready", "host", d.identity.Name, "address", d.address, "class", class.String())
	return d.serve(ctx, listener, local)
}

func (d *daemon) lockDataDir() (*os.File, error) {
	if err := os.MkdirAll(d.cfg.DataDir, 0o700); err != nil {
		return nil, err
	}
	// This path identifies hostd's slots and network rules, so resolve it to its one canonical form.
	dir, err := filepath.EvalSymlinks(d.cfg.DataDir)
	if err != nil {
		return nil, err
	}
	d.cfg.DataDir = dir
	f, err := filelock.Create(filepath.Join(dir, "hostd.lock"))
	if errors.Is(err, filelock.ErrHeld) {
		return nil, fmt.Errorf("%w %s", errDataDirInUse, dir)
	}
	return f, err
}

func (d *daemon) open(ctx context.Context, listening *net.TCPAddr) (err error) {
	cfg := d.cfg
	if err := checkReachable(ctx, cfg, listening); err != nil {
		return err
	}
	if d.link, err = openLink(ctx, cfg); err != nil {
		return err
	}
	d.identity = d.link.identity
	if d.address, err = advertised(ctx, cfg, listening); err != nil {
		return err
	}
	d.storage = &storageLink{
		client: storageapi.NewClient(cfg.DataDir), logger: cfg.Logger,
		config: storageapi.Config{ClusterID: d.identity.ClusterID, Store: cfg.Store, CacheBytes: cfg.CacheBytes},
	}
	served, err := d.storage.connect(ctx, isFinal)
	if err != nil {
		return fmt.Errorf("configure the storage server: %w", err)
	}
	files := slot.ServedFiles{Dir: cfg.DataDir, Client: d.storage.client}
	if err := block.Tidy(ctx, files, served.Slots); err != nil {
		return err
	}
	if files.Block, err = block.Choose(ctx, files, cfg.Block, cfg.Logger); err != nil {
		return err
	}

	d.maker = &slot.Maker{
		Dir: cfg.DataDir, Driver: d.platform.Driver, Logger: cfg.Logger,
		OtherDrivers: platform.OtherReleases(ctx, cfg.AssetsDir, d.platform.Driver, cfg.Logger),
		Files:        files,
	}
	if d.maker.Cgroups, err = cgroup.Open(cfg.CgroupParent); err != nil {
		return err
	}
	gauge, err := pressure.NewGauge(d.maker.Cgroups, cfg.MemoryBytes)
	if err != nil {
		return err
	}
	if err := d.openEgress(ctx); err != nil {
		return err
	}
	d.maker.Network, err = network.Open(network.Config{
		Range: cfg.SandboxNet, DNS: cfg.DNS, AllowPrivate: cfg.AllowPrivate, Proxy: d.egress, Owner: cfg.DataDir, Logger: cfg.Logger,
	})
	if err != nil {
		return err
	}
	// The network's rules have loaded the module that tracks connections, so its limits exist now.
	platform.RaiseLimits(hostcheck.SysctlDir, hostcheck.Limits(d.platform.Driver.Class().VMM, cfg.MaxSandboxes), cfg.Logger)
	if d.volumes, err = volume.Open(volume.Config{
		Dir: filepath.Join(cfg.PersistentDir, d.identity.ClusterID), Host: d.identity.Name, Store: storageapi.Objects{Client: d.storage.client}, Logger: cfg.Logger,
	}); err != nil {
		return fmt.Errorf("open --persistent-dir: %w", err)
	}
	d.slots = slot.NewPool(d.maker, cfg.SpareSlots, cfg.ResumeSlots)
	d.host = &microvm.Host{
		Slots: d.slots, Class: d.platform.Driver.Class(), Kernel: d.platform.Kernel, Storage: d.storage.client, Logger: cfg.Logger,
		Volumes: &volumelink.Router{Server: d.volumes, Nodes: rpc.Client{HTTP: &http.Client{Transport: d.link}, Base: d.link.client.Base}, Logger: cfg.Logger},
	}
	d.builder = build.New(d.host, d.platform.BaseImage, cfg.DataDir, hostrpc.ParallelBuilds(runtime.NumCPU()))
	d.builder.Tidy(ctx, served)
	if d.images, err = image.Open(ctx, cfg.Images, cfg.DataDir, d.storage.client, served.Slots, cfg.Logger); err != nil {
		return err
	}
	d.sandboxes, err = sandbox.Open(ctx, sandbox.Config{
		Dir: filepath.Join(cfg.DataDir, "vms"), Host: d.host, MaxVMs: cfg.MaxSandboxes, Changed: d.reportSoon, Logger: cfg.Logger,
		Leases: lease.Table(cfg.DataDir), Gauge: gauge, Overcommit: cfg.Overcommit, Metrics: d.metrics,
	}, d.maker, served.Slots)
	return err
}

func (d *daemon) serve(ctx context.Context, listener, local net.Listener) error {
	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	server := &http.Server{
		Handler:           d.link.onlyNodes(d.routes()),
		ReadHeaderTimeout: 30 * time.Second,
		ErrorLog:          slog.NewLogLogger(d.cfg.Logger.Handler(), slog.LevelDebug),
	}
	var tasks sync.WaitGroup
	var serveErr error
	tasks.Go(func() {
		if err := server.Serve(tls.NewListener(listener, d.identity.ServerTLS())); !errors.Is(err, http.ErrServerClosed) {
			serveErr = err
			stop(err)
		}
	})
	tasks.Go(func() { d.slots.Run(running) })
	tasks.Go(func() { d.maker.Network.Watch(running) })
	tasks.Go(func() { d.egress.Run(running, d.link.client) })
	tasks.Go(func() { d.sandboxes.Govern(running) })
	tasks.Go(func() { d.volumes.Run(running) })
	tasks.Go(func() { d.storage.watch(running, d.storageChanged, d.storageLost, d.slots.Refill) })
	tasks.Go(func() { d.link.run(running) })
	tasks.Go(func() { lease.Table(d.cfg.DataDir).Enforce(running, d.cfg.Logger) })
	tasks.Go(func() { stop(d.report(running)) })
	tasks.Go(func() { d.relayLogins(running) })
	tasks.Go(func() { d.servePause(running, local) })
	var pauseErr error
	if d.cfg.pauseAndExit {
		pauseErr = d.pause(running)
		stop(nil)
	}
	<-running.Done()

	removed := hostrpc.IsRemoved(context.Cause(running))
	stopVMs := removed || errors.Is(context.Cause(ctx), ErrStopVMs)
	d.sandboxes.Close(stopVMs)
	_ = server.Close() // cancels the builds
	tasks.Wait()
	d.calls.Lock()
	defer d.calls.Unlock()
	d.slots.Close()
	d.volumes.Close()
	if removed {
		serveErr = fmt.Errorf("this host was removed from the cluster, and has stopped its VMs; to join as a new one, stop the storage server and empty %s", d.cfg.DataDir)
	}
	serveErr = errors.Join(serveErr, d.closeEgress())
	if stopVMs {
		return errors.Join(serveErr, d.maker.Network.Teardown(), d.maker.Cgroups.Remove())
	}
	return errors.Join(serveErr, pauseErr)
}

func (d *daemon) storageChanged(status storageapi.Status) {
	faults := map[string]string{}
	for _, s := range status.Slots {
		if s.Fault != "" {
			faults[s.Name] = s.Fault
		}
	}
	d.host.SetFaults(faults)
	d.sandboxes.SetDisk(status.Stats.Disk)
	d.reportSoon()
}

func (d *daemon) storageLost() {
	d.host.StorageLost()
	d.slots.Flush()
	d.sandboxes.RefuseStartsFor(0) // the stop that a pause prepared for has come
	d.reportSoon()
}
