package state

import (
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// ErrBuildGone refuses a command about a build that was replaced, or whose template was deleted.
var ErrBuildGone = rpc.Errorf(rpc.Conflict, "the build was replaced or its template was deleted")

// CheckName says whether the team may give the name to the template with that ID.
// Templates and snapshots share their names, since a sandbox can be created from either.
func (v TemplateView) CheckName(team, name, id string) error {
	if t, err := v.Find(team, name); err == nil && t.ID != id {
		return rpc.Errorf(rpc.Conflict, "the name %q is taken by a template", name)
	}
	if _, err := View(v).Snapshot(team, name); err == nil {
		return rpc.Errorf(rpc.Conflict, "the name %q is taken by a snapshot", name)
	}
	return nil
}

// AddTemplate records a template with its first build as the attempt.
type AddTemplate struct {
	Template Template `json:"template"`
}

func (c AddTemplate) apply(tx *tx) error {
	if err := tx.view().Templates().CheckName(c.Template.Team, c.Template.Name, ""); err != nil {
		return err
	}
	tx.putTemplate(c.Template)
	return nil
}

// UpdateTemplate renames a template and, if Build has an ID, replaces its attempt.
type UpdateTemplate struct {
	Team  string    `json:"team"`
	ID    string    `json:"id"`
	Name  string    `json:"name"`
	Build Build     `json:"build,omitzero"`
	At    time.Time `json:"at"`
	// RememberName records the names that a rename takes away.
	RememberName bool `json:"remember_name,omitempty"`
}

func (c UpdateTemplate) apply(tx *tx) error {
	t, err := tx.ownTemplate(c.Team, c.ID)
	if err != nil {
		return err
	}
	if err := tx.view().Templates().CheckName(c.Team, c.Name, t.ID); err != nil {
		return err
	}
	if t.Of != "" {
		return rpc.Errorf(rpc.Invalid, "%q is a tag, and only a whole template can be updated", t.Name)
	}
	if c.RememberName && c.Name != t.Name {
		tx.rememberNames(c.At, slices.Collect(tx.view().Templates().Tags(t))...)
	}
	for tagged := range tx.view().Templates().Tags(t) {
		if tagged.Of != "" {
			tagged.Name = c.Name + ":" + tagged.Tag()
			tx.putTemplate(tagged)
		}
	}
	t.Name, t.UpdatedAt = c.Name, c.At
	if c.Build.ID != "" {
		if err := tx.checkCircle(t, c.Build); err != nil {
			return err
		}
		t.Attempt = c.Build
	}
	tx.putTemplate(t)
	return nil
}

// checkCircle refuses builds that would wait for each other for ever, as each does for its parent's.
func (tx *tx) checkCircle(t Template, b Build) error {
	seen := map[string]bool{"": true}
	for id := b.Parent; !seen[id]; {
		if seen[id] = true; id == t.ID {
			return rpc.Errorf(rpc.Invalid, "template %q cannot be built from itself or from one of its descendants", t.Name)
		}
		parent, _ := templates.first(tx.txn, byID, id)
		id = parent.InForce().Parent
	}
	return nil
}

func (tx *tx) ownTemplate(team, id string) (Template, error) {
	t, err := tx.view().Templates().Find(team, id)
	if err == nil && t.Team != team {
		err = rpc.Errorf(rpc.Conflict, "template %q is built in, and cannot be changed or deleted", t.Name)
	}
	return t, err
}

// DeleteTemplate deletes a template with its tags, if no pool uses any.
type DeleteTemplate struct {
	Team string    `json:"team"`
	ID   string    `json:"id"`
	At   time.Time `json:"at,omitzero"`
}

func (c DeleteTemplate) apply(tx *tx) error {
	t, err := tx.ownTemplate(c.Team, c.ID)
	if err != nil {
		return err
	}
	tx.rememberNames(c.At, slices.Collect(tx.view().Templates().Tags(t))...)
	for tagged := range tx.view().Templates().Tags(t) {
		if err := tx.deleteTemplate(tagged); err != nil {
			return err
		}
	}
	return nil
}

func (tx *tx) deleteTemplate(t Template) error {
	if p, ok := tx.view().Pools().OfTemplate(t.Team, t.ID); ok {
		return rpc.Errorf(rpc.Conflict, "template %q is used by pool %q", t.Name, p.Name)
	}
	tx.dropped = append(tx.dropped, t.captures()...)
	tx.use(t.Team, -1, t.usage())
	templates.delete(tx.txn, t)
	tx.releaseCache(t.ID)
	return nil
}

func (tx *tx) building(templateID, buildID string) (Template, error) {
	t, _ := templates.first(tx.txn, byID, templateID)
	if !t.Building() || t.Attempt.ID != buildID {
		return t, ErrBuildGone
	}
	return t, nil
}

// TryBuild precedes each try of a build. It holds on to the capture that the build starts from.
type TryBuild struct {
	TemplateID string `json:"template_id"`
	BuildID    string `json:"build_id"`
	From       string `json:"from,omitempty"`
	Traits     Traits `json:"traits"`
}

func (c TryBuild) apply(tx *tx) error {
	t, err := tx.building(c.TemplateID, c.BuildID)
	if err == nil && c.From != "" {
		err = tx.needCapture(c.From)
	}
	if err != nil {
		return err
	}
	t.Attempt.From, t.Attempt.Holds, t.Attempt.Traits = c.From, nil, c.Traits
	t.Attempt.Tries++
	tx.putTemplate(t)
	return nil
}

// FinishBuild records a failure, or else makes the build the active one and drops the warm
// sandboxes of the build before it.
type FinishBuild struct {
	TemplateID string  `json:"template_id"`
	BuildID    string  `json:"build_id"`
	Capture    Capture `json:"capture,omitzero"`
	// Traits, if set, replace those that the build was expected to have.
	Traits     *Traits   `json:"traits,omitempty"`
	Failure    string    `json:"failure,omitempty"`
	FailedStep string    `json:"failed_step,omitempty"`
	Log        string    `json:"log,omitempty"`
	At         time.Time `json:"at"`
}

func (c FinishBuild) apply(tx *tx) error {
	t, err := tx.building(c.TemplateID, c.BuildID)
	if err != nil {
		return err
	}
	b := t.Attempt
	b.From, b.Holds, b.Failure, b.FailedStep, b.Log, b.FinishedAt = "", nil, c.Failure, c.FailedStep, c.Log, c.At
	if t.Attempt = b; c.Failure != "" {
		tx.putTemplate(t)
		return nil
	}
	if c.Traits != nil {
		b.Traits = *c.Traits
	}
	tx.addCapture(c.Capture)
	tags := b.OtherTags
	b.Captures, b.OtherTags = []string{c.Capture.ID}, nil
	tx.activate(t, b, time.Time{})
	return tx.assign(tx.view().Templates().whole(t), tags, b, c.At)
}

// AddClassCapture gives the active build a capture for one more class of host.
type AddClassCapture struct {
	TemplateID string  `json:"template_id"`
	BuildID    string  `json:"build_id"`
	Capture    Capture `json:"capture"`
}

func (c AddClassCapture) apply(tx *tx) error {
	t, ok := templates.first(tx.txn, byID, c.TemplateID)
	if !ok || t.Active.ID != c.BuildID {
		return ErrBuildGone
	}
	tx.addCapture(c.Capture)
	t.Active.Captures = append(slices.Clone(t.Active.Captures), c.Capture.ID)
	tx.putTemplate(t)
	return nil
}
