// Package launch works out what a VM starts from, which hosts can run it, and which pools' rules
// bind it. Sandboxes and builds share it. It changes nothing in Raft and calls no host.
package launch

import (
	"errors"
	"maps"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Source is a template's active build, a snapshot or a booted image.
type Source struct {
	state.Origin
	Spec
	// At most one of Template and Snapshot has an ID.
	Template state.Template
	Snapshot state.Snapshot
}

// FindSource finds a template or else a snapshot. A template that has no build yet gives no captures.
func FindSource(view state.View, team, ref string) (src Source, err error) {
	var captures []string
	ref = state.PlainName(team, ref)
	if src.Template, err = view.Templates().Resolve(team, ref); err == nil {
		t := src.Template
		src.Origin = state.Origin{TemplateID: t.ID, TemplateName: t.Name, RootTemplateID: t.ID, BuildID: t.Active.ID, Lineage: t.Active.Traits.Lineage}
		captures, src.Replaceable = t.Active.Captures, true
	} else if s, noSnapshot := view.Snapshot(team, ref); noSnapshot == nil {
		src.Origin = state.Origin{TemplateID: s.ID, TemplateName: s.Name, RootTemplateID: s.RootTemplateID, BuildID: s.BuildID, Lineage: view.SnapshotLineage(s)}
		src.Snapshot, captures = s, []string{s.Capture}
	} else {
		return src, err
	}
	src.Shared = src.Snapshot.PolicyID == ""
	for _, id := range captures {
		c, _ := view.Capture(id)
		src.Captures = append(src.Captures, c)
	}
	return src, nil
}

// OriginAt returns the origin of a sandbox that is created from the source at an epoch.
func (src Source) OriginAt(epoch uint64) state.Origin {
	if t := src.Template; t.ID != "" {
		src.Lineage = append(state.Lineage{{Template: t.ID, Of: t.Of, Since: epoch, RateLimits: t.Active.Traits.RateLimits}}, src.Lineage...)
	}
	return src.Origin
}

// Unbuilt says why nothing can start from a template that has no active build.
func Unbuilt(f *fleet.Fleet, t state.Template) error {
	if t.Building() && len(f.Ready()) == 0 {
		return rpc.Errorf(rpc.Busy, "template %q is still being built, and no host is ready to build it: see `warren host list`", t.Name)
	}
	if t.Building() {
		return rpc.Errorf(rpc.Busy, "template %q is still being built", t.Name)
	}
	if t.Attempt.ID == "" {
		return rpc.Errorf(rpc.NotFound, "template %q was not found: it has no build with the tag %q", t.Name, t.Tag())
	}
	return rpc.Errorf(rpc.Conflict, "the build of template %q failed: %s", t.Name, t.Attempt.Failure)
}

// MergeEnv returns the variables of both. Those of over win.
func MergeEnv(under, over map[string]string) map[string]string {
	if len(under) == 0 {
		return over
	}
	env := maps.Clone(under)
	maps.Copy(env, over)
	return env
}

// Outdated reports whether a start from the source failed only because the source was deleted or
// rebuilt meanwhile, so that it is worth resolving again.
func (src Source) Outdated(view state.View, err error) bool {
	_, refused := errors.AsType[*rpc.Error](err)
	if !refused {
		return false
	}
	_, still := view.Capture(src.Captures[0].ID)
	return !still
}
