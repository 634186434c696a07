// Package simhost is a host without VMs, for tests and benchmarks of the control plane. It joins a
// cluster and keeps the contract of package hostrpc over real mutual TLS.
//
// A guest is two strings, its disk and its memory. A PUT to it sets both to the body, and every
// request gets its Guest as JSON.
package simhost

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
)

const reportInterval = 25 * time.Millisecond

// Config describes a host.
type Config struct {
	// Dir keeps the host's identity.
	Dir string
	// Server returns the control plane's present cluster address.
	Server func() string
	Token  string
	// Store is shared by the cluster's hosts.
	Store *Store
	// StoreAt is the host's way to it, by default "store".
	StoreAt string
	// Site may be shared too. By default the host has its own.
	Site *Site
	// CPU tells classes apart.
	CPU string
	// MaxVMs defaults to 10000.
	MaxVMs int
	// MemoryMiB defaults to a TiB. Each VM uses UsedMiB of it.
	MemoryMiB, UsedMiB int
	Labels             hostrpc.Labels
	// NoEgressProxy makes it a host of a release that has none.
	NoEgressProxy bool
	// ReportInterval defaults to 25 ms.
	ReportInterval time.Duration
	// ListsAll makes it report as the first release of hostd does: every VM each time, without digests.
	ListsAll bool
	// Unfenced breaks the contract, to show that a test would notice: the host gives traffic to
	// VMs that are closed, whose leases have lapsed, or that the leader has not confirmed.
	Unfenced bool
}

// Guest is all there is to a simulated VM.
type Guest struct {
	hostrpc.StartRequest
	Disk   string
	Memory string
}

// Host is a simulated hostd. What it holds lasts through Down and Up, as real VMs do.
type Host struct {
	interceptor
	builder

	cfg      Config
	identity *pki.Identity
	down     func()
	reporter atomic.Pointer[hostrpc.Reporter]

	mu  sync.Mutex
	vms map[hostrpc.VM]*vm
	// order has the VMs as they were started, and those that were stopped since the last report. Going by it keeps the
	// reports of hundreds of hosts from taking the processors that a benchmark measures.
	order   []*vm
	stopped map[hostrpc.VM]bool
	held    map[string]image
	// stalled keeps captures from reaching the store.
	stalled      bool
	memoryShort  bool
	otherClasses []hostrpc.Class
	refusesLoad  func(capture string) bool
	// muted keeps reports from being sent. reportErr is the outcome of the last that was.
	muted            bool
	reportErr        error
	answered, listed int
	pass             pass
	outbox           outbox
	// unserved is for the report about volumes.
	unserved []string
	told     hostrpc.ClusterStore
}

type vm struct {
	Guest
	end      *hostrpc.End
	lastUsed time.Time
	// expiry is the end of the lease, if the VM has one.
	expiry          time.Time
	closed, stopped bool
	class           hostrpc.Class
	evict           hostrpc.Eviction
	// digest is that of the settings, or 0 if it has not been worked out since they changed.
	digest uint64
	// totals and toldEnd are for its items of activity.
	totals  hostrpc.Totals
	toldEnd bool
}

// Join enrols a host and brings it up.
func Join(ctx context.Context, cfg Config) (*Host, error) {
	identity, err := pki.Enroll(ctx, pki.Host, cfg.Dir, cfg.Server(), cfg.Token)
	if err != nil {
		return nil, err
	}
	cfg.MaxVMs, cfg.MemoryMiB = cmp.Or(cfg.MaxVMs, 10000), cmp.Or(cfg.MemoryMiB, 1<<20)
	cfg.ReportInterval = cmp.Or(cfg.ReportInterval, reportInterval)
	cfg.Site = cmp.Or(cfg.Site, &Site{ID: identity.Name})
	h := &Host{
		cfg: cfg, identity: identity, vms: map[hostrpc.VM]*vm{}, stopped: map[hostrpc.VM]bool{},
		held: map[string]image{}, interceptor: interceptor{hooks: map[string]Hook{}, calls: map[string]int{}},
	}
	h.builder = builder{host: h}
	return h, h.Up()
}

// ID returns the name that the cluster gave the host.
func (h *Host) ID() string { return h.identity.Name }

// Up starts to serve, on a new port, and to report.
func (h *Host) Up() error {
	var lc net.ListenConfig
	l, err := lc.Listen(context.Background(), "tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	h.reporter.Store(&hostrpc.Reporter{})
	server := &http.Server{Handler: h.handler(), ReadHeaderTimeout: time.Minute, ErrorLog: slog.NewLogLogger(slog.DiscardHandler, 0)}
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() { _ = server.Serve(tls.NewListener(l, h.identity.ServerTLS())) })
	wg.Go(func() { h.reportUntil(ctx, l.Addr().String()) })
	h.down = func() {
		cancel()
		_ = server.Close()
		wg.Wait()
	}
	return nil
}

// Down breaks every connection and stops reporting, as if hostd had died.
func (h *Host) Down() { h.down() }

func (h *Host) class() hostrpc.Class {
	return hostrpc.Class{VMM: "simulated", Version: "1", Accelerator: "none", Arch: "amd64", CPU: h.cfg.CPU}
}

func (h *Host) reportUntil(ctx context.Context, address string) {
	transport := &http.Transport{TLSClientConfig: h.identity.ClientTLS()}
	defer transport.CloseIdleConnections()
	var statuses []hostrpc.VMStatus
	for first := true; ; first = false {
		if !first && !await.Sleep(ctx, h.cfg.ReportInterval-reportInterval) {
			return
		}
		h.mu.Lock()
		r := hostrpc.Report{
			Address: address, Hostname: "simulated", Class: h.class(), OtherClasses: h.otherClasses, Labels: h.cfg.Labels, Site: h.cfg.Site.ID,
			CPUs: 2, MemoryMiB: h.cfg.MemoryMiB, MaxVMs: h.cfg.MaxVMs, EgressProxy: !h.cfg.NoEgressProxy,
		}
		r.Store = h.storeStatus()
		r.Volumes = &hostrpc.VolumeReport{Unserved: slices.Clone(h.unserved)}
		h.order = slices.DeleteFunc(h.order, func(v *vm) bool { return v.stopped })
		vms, now := slices.Clone(h.order), time.Now()
		r.VMs = statuses[:0]
		for _, v := range vms {
			r.VMs = append(r.VMs, v.status(now))
		}
		statuses = r.VMs
		r.MemoryAvailableMiB = r.MemoryMiB - r.LiveVMs()*h.cfg.UsedMiB
		for id := range h.held {
			r.Captures = append(r.Captures, hostrpc.CaptureStatus{ID: id, Durable: h.cfg.Store.Has(id)})
		}
		h.mu.Unlock()
		// Each report is sent late, as a real one can be.
		if !await.Sleep(ctx, reportInterval) {
			return
		}
		h.send(ctx, rpc.Client{HTTP: &http.Client{Transport: transport}, Base: "https://" + h.cfg.Server()}, r, vms)
	}
}

func (v *vm) status(now time.Time) hostrpc.VMStatus {
	if v.digest == 0 {
		v.digest = v.Digest()
	}
	return hostrpc.VMStatus{VM: v.VM, IdleFor: now.Sub(v.lastUsed), End: v.end, Lease: v.Lease, Closed: v.closed, Evict: v.evict, Digest: v.digest}
}

// locked serves a method under the host's mutex.
func locked[Req, Resp any](h *Host, mux *http.ServeMux, m rpc.Method[Req, Resp], f func(Req) (Resp, error)) {
	m.Handle(mux, func(_ context.Context, req Req) (Resp, error) {
		h.mu.Lock()
		defer h.mu.Unlock()
		return f(req)
	})
}

func (h *Host) handler() http.Handler {
	mux := http.NewServeMux()
	locked(h, mux, hostrpc.Start, h.start)
	locked(h, mux, hostrpc.Update, h.update)
	locked(h, mux, hostrpc.Capture, h.capture)
	locked(h, mux, hostrpc.Stop, h.stop)
	locked(h, mux, hostrpc.Inspect, h.inspect)
	inspector{h}.handle(mux)
	locked(h, mux, hostrpc.TakeActivity, h.takeActivity)
	h.handleBuilds(mux)
	locked(h, mux, hostrpc.Forget, h.forget)
	locked(h, mux, hostrpc.Verify, h.verify)
	h.handleCollection(mux)
	hostrpc.WaitDurable.Handle(mux, h.waitDurable)
	h.handleStore(mux)
	converter{h}.handle(mux)
	volumeHome{h}.handle(mux)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get(hostrpc.HeaderSandbox) != "" {
			h.serveTraffic(w, r)
			return
		}
		h.intercept(w, r, mux)
	})
}

func (h *Host) serveGuest(w http.ResponseWriter, r *http.Request) {
	epoch, _ := strconv.ParseUint(r.Header.Get(hostrpc.HeaderEpoch), 10, 64)
	body, _ := io.ReadAll(r.Body)
	h.mu.Lock()
	defer h.mu.Unlock()
	v, refusal := h.addressee(hostrpc.VM{Sandbox: r.Header.Get(hostrpc.HeaderSandbox), Epoch: epoch})
	if v == nil {
		w.Header().Set(hostrpc.HeaderRefusal, refusal)
		w.WriteHeader(http.StatusBadGateway)
		return
	}
	if v.lastUsed = time.Now(); r.Method == http.MethodPut {
		v.Disk, v.Memory = string(body), string(body)
	}
	_ = json.NewEncoder(w).Encode(v.Guest)
}
