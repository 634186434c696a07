package state

import (
	"slices"
	"strings"

	"github.com/google/uuid"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// This file lets a build's ID stand where a tag can, as in "NAME:BUILD_ID".

// AnswersTo reports whether id is the build's own, or that of a build that it has replaced.
func (b Build) AnswersTo(id string) bool {
	return id != "" && (b.ID == id || slices.Contains(b.Replaces, id))
}

// BuildNotReadyError refuses "NAME:BUILD_ID" if no sandbox can start from that build. It is rpc.NotFound.
type BuildNotReadyError struct{ error }

// Unwrap returns the *rpc.Error.
func (e BuildNotReadyError) Unwrap() error { return e.error }

// Resolve is Find for a name that something starts from. For "NAME:BUILD_ID" it returns the record of
// a tag that points at the build, and prefers one that has a pool.
func (v TemplateView) Resolve(team, ref string) (Template, error) {
	t, missing := v.Find(team, ref)
	name, id, _ := strings.Cut(ref, ":")
	if missing == nil || uuid.Validate(id) != nil {
		return t, missing
	}
	whole, err := v.Find(team, name)
	if err != nil {
		return Template{}, missing
	}
	for tagged := range v.Tags(whole) {
		if !tagged.Active.AnswersTo(id) {
			continue
		}
		if _, pooled := View(v).Pools().OfTemplate(team, tagged.ID); pooled {
			return tagged, nil
		} else if t.ID == "" {
			t = tagged
		}
	}
	if t.ID != "" {
		return t, nil
	}
	// Harbor takes "does not exist" as the sign to ask for the build's status, and to wait for it.
	return t, BuildNotReadyError{rpc.Errorf(rpc.NotFound, "tag %q does not exist for template %q: %s", id, whole.Name, v.whyNotReady(whole, id))}
}

func (v TemplateView) whyNotReady(t Template, buildID string) string {
	switch _, b, found := v.Build(t, buildID); {
	case found && b.Failure != "":
		return "that build failed"
	case found:
		return "that build is still running"
	case slices.ContainsFunc(t.Reservations, func(r Reservation) bool { return r.BuildID == buildID }):
		return "that build is waiting for its steps"
	}
	return "it has no such build, and a build lasts only while a tag points at it"
}
