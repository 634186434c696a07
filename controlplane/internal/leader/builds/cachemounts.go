package builds

import (
	"encoding/json"
	"slices"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/plan"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// The files of a RUN --mount=type=cache lie hidden on the disk of the step that mounted it, so later steps find them
// there. For other stages and builds, an entry of the team's cache names the last step that mounted it.

func hashOf(parts ...any) string {
	text, _ := json.Marshal(parts) // no field can fail
	return ids.Hash(string(text))
}

// cacheMountKey holds the lineage, so that files made under a pool's rules reach no build that is free of them.
func (r *buildRun) cacheMountKey(s *plan.Stage, m hostrpc.StepMount) string {
	return hashOf("cache mount", m.ID, s.Base.Capture.Class.Arch, r.lineage)
}

// prepareCacheMounts gives each cache mount of the steps its final ID. Where another disk than from has newer files for a
// cache, it names that disk in the cache's first mount.
func (r *buildRun) prepareCacheMounts(s *plan.Stage, from string, steps []layer) error {
	view, seen := r.term.View(), map[string]bool{}
	current, _ := view.Templates().Find(r.template.Team, r.template.ID)
	var latest []string
	for _, step := range steps {
		for i := range step.Mounts() {
			m := &step.Run.Mounts[i]
			if m.Kind != hostrpc.CacheMount {
				continue
			}
			// As in BuildKit, caches of one ID are separate if they start out differently.
			m.ID = hashOf(m.ID, m.UID, m.GID, m.Mode, m.Files)
			entry, ok := view.Templates().Cached(r.template.Team, r.cacheMountKey(s, *m))
			// A build without the cache holds only the steps that it has run itself.
			usable := ok && (!r.template.Attempt.NoCache || slices.Contains(current.Attempt.Holds, entry.Capture))
			if usable && !seen[m.ID] && !descends(view, from, entry.Capture, s.Base.Capture.ID) {
				m.Latest, latest = entry.Capture, append(latest, entry.Capture)
			}
			seen[m.ID] = true
		}
	}
	if len(latest) == 0 {
		return nil
	}
	return r.hold(state.HoldForBuild{Hold: latest})
}

// descends reports whether a capture is ancestor, or was made from it by steps since base.
func descends(view state.View, capture, ancestor, base string) bool {
	for capture != "" && capture != base {
		if capture == ancestor {
			return true
		}
		record, _ := view.Capture(capture)
		capture = record.Parent
	}
	return false
}

// cacheMountEntries returns the entries that make a step the last to have mounted its caches.
func (r *buildRun) cacheMountEntries(s *plan.Stage, step hostrpc.Step) (entries []state.Cached) {
	for _, m := range step.Mounts() {
		if m.Kind == hostrpc.CacheMount {
			entries = append(entries, r.layerEntry(r.cacheMountKey(s, m), step.Capture))
		}
	}
	return entries
}
