package sandboxes

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// CheckRateLimits refuses limits that none of the hosts can enforce. A pool's limits also reach the VMs
// that run, so with its templateID it refuses them if one of those is on such a host.
func (o *Owner) CheckRateLimits(team, templateID string, limits hostrpc.RateLimits) error {
	if limits.IsZero() {
		return nil
	}
	view := o.term.View()
	t, _ := view.Templates().Find(team, templateID) // without one, nothing is bound
	descends := func(a state.Ancestor) bool { return cmp.Or(a.Of, a.Template) == cmp.Or(t.Of, t.ID) }
	var refusal error
	anyCan := false
	for host := range view.Hosts().All() {
		h := o.term.Fleet.Status(host.ID)
		if h.Gone() || h.SeenAt.IsZero() {
			continue
		}
		err := launch.CheckEnforces(h, limits)
		if refusal, anyCan = cmp.Or(refusal, err), anyCan || err == nil; err == nil || t.ID == "" {
			continue
		}
		for sb := range view.SandboxesOn(h.ID) {
			if sb.Team == team && slices.ContainsFunc(view.LineageOf(sb.Origin), descends) {
				return fmt.Errorf("%w, and it runs the pool's sandbox %s; drain the host first", err, sb.ID)
			}
		}
	}
	if anyCan || refusal == nil {
		return nil
	}
	return fmt.Errorf("%w, and no other host can enforce these limits", refusal)
}
