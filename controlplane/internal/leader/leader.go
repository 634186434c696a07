// Package leader does everything that changes the cluster: users' operations, and the duties that
// bring hosts in line with the state. A Leader lasts for one Raft term. It holds the owners in the
// packages below this one, each of which has its own memory, locks and duties.
//
// These rules keep Raft and the hosts consistent:
//
//   - A VM starts first and is recorded second. It ends in Raft first and on its host second. So a
//     crash leaves only VMs that Raft does not know, and reconciliation stops those.
//   - The exception is a pause, whose host keeps the outcome until it is recorded.
//   - An operation holds its sandbox's lock from before the first call to the host until after the
//     commit, and reconciliation takes the same lock. Delete and the loss of a host take none: they
//     make the commit of whatever is in flight fail.
//   - A caller's context bounds only waiting in line. Work that has begun runs to its end.
//
// Some locks and permits are held across calls to hosts and commits. They nest only in these orders:
//
//   - An idempotency key and then a claim (sandboxes), or a team's pools (pools), or a permit for a move
//     (hosts) or for a capture (vms); then a sandbox (vms); then the new children of its fork.
//   - The boot of an image or a template at one size (sizes), then a permit for a build (hostwork).
//   - A collection (storage), then a volume (volumes).
package leader

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/archive"
	"github.com/warren-vm/warren/controlplane/internal/leader/builds"
	"github.com/warren-vm/warren/controlplane/internal/leader/hosts"
	"github.com/warren-vm/warren/controlplane/internal/leader/hostwork"
	"github.com/warren-vm/warren/controlplane/internal/leader/images"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/pools"
	"github.com/warren-vm/warren/controlplane/internal/leader/records"
	"github.com/warren-vm/warren/controlplane/internal/leader/sandboxes"
	"github.com/warren-vm/warren/controlplane/internal/leader/secrets"
	"github.com/warren-vm/warren/controlplane/internal/leader/sizes"
	"github.com/warren-vm/warren/controlplane/internal/leader/storage"
	"github.com/warren-vm/warren/controlplane/internal/leader/teams"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/leader/vms"
	"github.com/warren-vm/warren/controlplane/internal/leader/volumes"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/trace"
)

// Config holds what outlasts a term.
type Config struct {
	term.Config
	Images images.Limits
	// CollectGrace is how long collection keeps what it finds unreferenced. Zero is the default.
	CollectGrace time.Duration
	Archive      *archive.Archive
}

// Leader is safe for concurrent use. Its owners' errors carry an rpc.Code where one fits.
type Leader struct {
	Sandboxes sandboxes.Owner
	Pools     pools.Owner
	Builds    builds.Owner
	Images    images.Owner
	Volumes   volumes.Owner
	Storage   storage.Owner
	Hosts     hosts.Owner
	Teams     teams.Owner
	Records   records.Owner
	Secrets   secrets.Owner

	term  term.Term
	vms   vms.Owner
	work  hostwork.Owner
	sizes sizes.Owner
	loads *launch.LoadFailures
}

// New returns the leader of a term that ends with ctx. The store must have caught up with the log.
func New(ctx context.Context, number uint64, cfg Config) (*Leader, error) {
	l := &Leader{
		Sandboxes: sandboxes.New(), Pools: pools.New(), Builds: builds.New(), Images: images.New(cfg.Images),
		Volumes: volumes.New(), Storage: storage.New(cfg.CollectGrace), Hosts: hosts.New(), Teams: teams.New(), Secrets: secrets.New(),
		term: term.New(ctx, number, cfg.Config), vms: vms.New(cfg.Store.View()), work: hostwork.New(), loads: &launch.LoadFailures{},
		sizes: sizes.New(cfg.Images.WithDefaults().Keep), Records: records.New(cfg.Archive),
	}
	l.bind()
	l.Hosts.Expect(l.term.View())
	return l, l.Sandboxes.DeleteUnfinishedSnapshots()
}

// bind gives each owner the term and the owners that it calls.
func (l *Leader) bind() {
	t := &l.term
	l.vms.Bind(t)
	l.work.Bind(t)
	l.Teams.Bind(t)
	l.Records.Bind(t)
	l.Secrets.Bind(t)
	l.Volumes.Bind(t)
	l.sizes.Bind(t, l.loads, &l.work)
	l.Images.Bind(t, &l.sizes, &l.work)
	l.Builds.Bind(t, l.loads, &l.work, &l.Images)
	l.Sandboxes.Bind(t, l.loads, &l.vms, &l.work, &l.Builds, &l.Images, &l.sizes)
	l.Pools.Bind(t, &l.vms, &l.Sandboxes, &l.Builds)
	l.Hosts.Bind(t, &l.vms, &l.work, &l.Sandboxes, &l.Records, &l.Storage)
	l.Storage.Bind(t, &l.vms, &l.work, &l.Volumes)
}

// For returns the leader as one request sees it: its calls to hosts carry the request's ID, and it
// marks phases in the request's trace. The copy shares every owner's memory and locks.
func (l *Leader) For(request context.Context, id string) *Leader {
	c := *l
	c.term.Ctx = trace.Carry(rpc.WithRequestID(l.term.Ctx, id), request)
	c.bind()
	return &c
}

// Run does the leader's duties, and returns when the term is over and they have all stopped.
func (l *Leader) Run() {
	var wg sync.WaitGroup
	for _, duty := range slices.Concat(
		l.Sandboxes.Duties(), l.Pools.Duties(), l.Builds.Duties(), l.Images.Duties(), l.sizes.Duties(),
		l.Volumes.Duties(), l.Storage.Duties(), l.Hosts.Duties(), l.Teams.Duties(), l.Records.Duties(),
	) {
		wg.Go(duty)
	}
	wg.Wait()
	l.term.Jobs.Wait()
}

// Observe takes in a host's report, and starts a job for each difference from the state. A report
// can be older than the last operation, so each job looks again, under the sandbox's lock.
func (l *Leader) Observe(host string, r hostrpc.Report) (hostrpc.ReportReply, error) {
	if err := l.Hosts.Join(host, r); err != nil {
		return hostrpc.ReportReply{}, err
	}
	r = l.Storage.CheckStore(host, r)
	l.term.Fleet.Observe(host, r.WithoutVMs())
	view := l.term.View()
	l.Storage.Reconcile(view, host, r)
	if r.Fault == "" && !view.Unconfirmed() {
		l.Hosts.HandInAll(view, host)
	}
	return l.vms.Reconcile(host, r)
}

// ReadLogin implements hostrpc.ReadLogin for the calling host.
func (l *Leader) ReadLogin(host string, ref hostrpc.LoginRef) (hostrpc.RegistryLogin, error) {
	return l.work.ReadLogin(host, ref)
}
