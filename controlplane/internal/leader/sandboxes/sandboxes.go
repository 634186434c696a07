// Package sandboxes has the operations on sandboxes: create, pause, resume, fork, snapshot, rollback,
// move and delete. It starts every VM, in start.go. Package vms has the steps on one that runs.
package sandboxes

import (
	"context"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/leader/vms"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/trace"
)

// Logins lets a host read the registry logins that a VM's disks need.
type Logins interface {
	GrantLogins(host, team string, links state.Links) (done func())
}

// Templates captures a template for hosts that cannot restore the captures that it has.
type Templates interface {
	CaptureForOtherClass(t state.Template, selector hostrpc.Labels) *term.Job
	AwaitOtherClass(ctx context.Context, t state.Template, selector hostrpc.Labels) error
}

// Images prepares the images that creates name.
type Images interface {
	Use(queue context.Context, team, name string, size hostrpc.Machine, start func(launch.Source) error) error
}

// Sizes prepares templates at the sizes that creates ask for.
type Sizes interface {
	Resize(queue context.Context, team string, src launch.Source, size hostrpc.Machine, start func(launch.Source) error) error
}

// Owner is safe for concurrent use.
type Owner struct {
	term      *term.Term
	loads     *launch.LoadFailures
	vms       *vms.Owner
	logins    Logins
	templates Templates
	images    Images
	sizes     Sizes
	*shared
}

type shared struct {
	// keys has a lock for each idempotency key, and claims for each warm sandbox. They are taken in
	// that order, and before the sandbox's own.
	keys, claims term.Locks
	room         reservations
	unique       uniqueIndexes
	// withinCount has the pools in which no sandbox has too many checkpoints. Only applyPolicies uses it.
	withinCount map[pruning]bool
}

// New returns an owner that needs Bind.
func New() Owner {
	return Owner{shared: &shared{room: reservations{teams: map[string]map[*state.Sandbox]bool{}}}}
}

// Bind sets the term that this copy of the owner works in, and the owners that it calls.
func (o *Owner) Bind(t *term.Term, loads *launch.LoadFailures, vms *vms.Owner, logins Logins, templates Templates, images Images, sizes Sizes) {
	o.term, o.loads, o.vms, o.logins, o.templates, o.images, o.sizes = t, loads, vms, logins, templates, images, sizes
}

// Duties returns what runs for as long as the term lasts.
func (o *Owner) Duties() []func() {
	return []func(){
		o.term.Duty(5*time.Millisecond, o.expireSandboxes),
		o.term.Duty(100*time.Millisecond, o.expirePaused),
		o.term.Duty(20*time.Millisecond, o.wakeDisplaced),
		o.term.Duty(100*time.Millisecond, o.applyPolicies),
	}
}

// operate calls f with the team's running or paused sandbox, under its lock. It returns the
// sandbox as f left it.
func (o *Owner) operate(ctx context.Context, team, id string, f func(state.Sandbox) error) (state.Sandbox, error) {
	if sb, err := o.term.View().Sandbox(team, id); err != nil {
		return sb, err
	}
	trace.Mark(o.term.Ctx, "request")
	unlock, err := o.vms.Queue(ctx, id)
	if err != nil {
		return state.Sandbox{}, err
	}
	defer unlock()
	trace.Mark(o.term.Ctx, "queue")
	sb, err := o.term.View().Sandbox(team, id)
	if err != nil {
		return sb, err
	}
	err = f(sb)
	// Whatever else went wrong, an end of the sandbox is what the caller needs to hear of.
	after, ended := o.term.View().Sandbox(team, id)
	if ended != nil {
		return after, ended
	}
	return after, err
}
