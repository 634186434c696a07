// Package storage looks after the store: which hosts have the cluster's, which captures have reached
// it, and the collection of what nothing refers to.
package storage

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/collection"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// VMs is for a capture that no record names, which may be that of a sandbox's pause.
type VMs interface {
	Locked(id string, f func(state.Sandbox) error) error
	Settle(state.Sandbox) (state.Sandbox, error)
	CountKept(view state.View, host string) (n int, known bool)
}

// Work knows the captures that hosts are making, and that Raft does not show yet.
type Work interface {
	Expects(capture string) bool
	Busy(host string) bool
}

// Volumes does the volumes' part of a collection.
type Volumes interface {
	Sweep(grace time.Duration) (hostrpc.SweepResult, error)
}

// Owner is safe for concurrent use.
type Owner struct {
	term    *term.Term
	vms     VMs
	work    Work
	volumes Volumes
	*shared
}

type shared struct {
	// collecting is a slot that one pass holds. It and adopting are never held together.
	collecting chan struct{}
	// These belong to the pass that holds it:
	collector collection.Collector
	watch     state.CaptureWatch
	backups   []string // the IDs of those that the last pass saw
	sweeper   string
	failures  int      // of the sweeper's last passes
	failed    []string // the sweepers that were replaced for their failures

	// holds gives one unit to each HoldCollection, and all to a pass.
	holds *semaphore.Weighted

	// grace is how long regular passes keep what they have found unreferenced.
	grace time.Duration
	// keeping says that the last pass kept something, and a full store has not asked for another since.
	keeping atomic.Bool

	// adopting is held while a store is given its identity and recorded.
	adopting sync.Mutex
	// findings holds a finding for each host whose store was examined and not accepted.
	findings sync.Map
	// missing holds, for each host, the set of its captures that its last report did not list.
	missing sync.Map
}

// New returns an owner that needs Bind.
func New(grace time.Duration) Owner {
	return Owner{shared: &shared{collecting: make(chan struct{}, 1), holds: semaphore.NewWeighted(allHolds), grace: cmp.Or(grace, DefaultCollectGrace)}}
}

// Bind sets the term that this copy of the owner works in, and the owners that it calls.
func (o *Owner) Bind(t *term.Term, vms VMs, work Work, volumes Volumes) {
	o.term, o.vms, o.work, o.volumes = t, vms, work, volumes
}

// Duties returns what runs for as long as the term lasts.
func (o *Owner) Duties() []func() {
	return []func(){o.collectRegularly}
}
