package sandboxes

import (
	"sync"

	"github.com/warren-vm/warren/controlplane/internal/state"
)

// reservations holds room for the sandboxes that are on their way to a phase, in their team's quota
// and under their pool's limit. So a burst is refused before it starts any VM. The commit checks both
// again, except for a pause, whose VM has ended by then.
type reservations struct {
	mu sync.Mutex
	// teams holds each sandbox as it will be. Two calls can reserve room for the same one.
	teams map[string]map[*state.Sandbox]bool
}

// reserve holds room for the sandbox to be in the phase, with the machine that it names. Call release
// after the commit. The error is a state.QuotaError, or rpc.Busy if the pool is full.
func (o *Owner) reserve(sb state.Sandbox, phase state.Phase) (release func(), err error) {
	view := o.term.View()
	team, _ := view.Teams().Find(sb.Team)
	if pool, _ := view.Pools().OfTemplate(sb.Team, sb.TemplateID); team.Quota == (state.Usage{}) && (phase != state.Running || pool.MaxSandboxes == 0) {
		return func() {}, nil
	}
	r, wanted := &o.room, new(sb)
	wanted.Phase = phase
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.check(o.term.View(), wanted); err != nil {
		return nil, err
	}
	if r.teams[wanted.Team] == nil {
		r.teams[wanted.Team] = map[*state.Sandbox]bool{}
	}
	r.teams[wanted.Team][wanted] = true
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if delete(r.teams[wanted.Team], wanted); len(r.teams[wanted.Team]) == 0 {
			delete(r.teams, wanted.Team)
		}
	}, nil
}

// check says whether the sandbox fits beside what is recorded and what is reserved. It needs r.mu.
func (r *reservations) check(view state.View, sb *state.Sandbox) error {
	reserved, inPool, counted := state.Usage{}, 1, map[string]bool{sb.ID: true}
	for other := range r.teams[sb.Team] {
		recorded, _ := view.SandboxByID(other.ID)
		if recorded.Phase == other.Phase || recorded.Phase == state.Ended || counted[other.ID] {
			continue
		}
		reserved, counted[other.ID] = reserved.Plus(1, other.Usage()), true
		reserved.DiskMiB -= recorded.Usage().DiskMiB // which a pause or a resume leaves as it is
		if other.Phase == state.Running && other.TemplateID == sb.TemplateID {
			inPool++
		}
	}
	recorded, _ := view.SandboxByID(sb.ID)
	if err := view.Teams().CheckQuota(sb.Team, reserved, sb.Usage().Plus(-1, recorded.Usage())); err != nil || sb.Phase != state.Running {
		return err
	}
	return view.Pools().CheckRoom(sb.Team, sb.TemplateID, inPool)
}
