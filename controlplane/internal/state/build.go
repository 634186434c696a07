package state

import (
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// This file holds what E2B's template builder adds to templates: tags, and builds that wait for their steps.
//
// A tag other than the default is a template of its own, named "name:tag". So it starts sandboxes,
// builds and gains captures as any template does. It is renamed and deleted with the one it is of.

// DefaultTag is the tag of a template's own active build.
const DefaultTag = "default"

// Bounds for one template. Changing one changes what a stored log means.
const (
	MaxTags         = 1000
	maxReservations = 32
)

// Step is a step of E2B's builder, as given.
type Step struct {
	Type  string   `json:"type"`
	Args  []string `json:"args,omitempty"`
	Force bool     `json:"force,omitempty"`
	// Files is the key of the upload that a COPY reads.
	Files string `json:"files,omitempty"`
}

// Reservation is a build whose steps have not come yet.
type Reservation struct {
	BuildID     string          `json:"build_id"`
	At          time.Time       `json:"at,omitzero"`
	Tags        []string        `json:"tags"`
	Machine     hostrpc.Machine `json:"machine"`
	FreeDiskMiB int             `json:"free_disk_mib,omitempty"`
	MaxSize     hostrpc.Machine `json:"max_size,omitzero"`
}

// Tag returns the tag that the record stands for.
func (t Template) Tag() string {
	if _, tag, ok := strings.Cut(t.Name, ":"); ok {
		return tag
	}
	return DefaultTag
}

// Tags yields the template itself and then the records of its other tags, by name.
func (v TemplateView) Tags(t Template) iter.Seq[Template] {
	return slices.Values(slices.AppendSeq([]Template{t}, templates.under(v.txn, byName, key(t.Team, t.Name+":"))))
}

// Build finds a build among a template's tags, and returns the record that has it.
func (v TemplateView) Build(t Template, id string) (Template, Build, bool) {
	for tagged := range v.Tags(t) {
		for _, b := range []Build{tagged.Attempt, tagged.Active} {
			if b.AnswersTo(id) {
				return tagged, b, true
			}
		}
	}
	return Template{}, Build{}, false
}

// tagged returns the record of a tag, which is new if there was none. Its ID follows from the tag.
func (tx *tx) tagged(t Template, tag string, at time.Time) (Template, error) {
	if tag == DefaultTag {
		return tx.view().Templates().Find(t.Team, t.ID)
	}
	if found, ok := templates.first(tx.txn, byName, key(t.Team, t.Name+":"+tag)); ok {
		return found, nil
	}
	if len(slices.Collect(tx.view().Templates().Tags(t))) > MaxTags {
		return Template{}, rpc.Errorf(rpc.Conflict, "template %q has %d tags, which is the limit", t.Name, MaxTags)
	}
	return Template{ID: t.ID + ":" + tag, Team: t.Team, Name: t.Name + ":" + tag, Of: t.ID, CreatedAt: at}, nil
}

// activate makes the build the one that the record's sandboxes start from.
func (tx *tx) activate(t Template, b Build, at time.Time) {
	if t.Active.ID != b.ID {
		for p := range pools.under(tx.txn, byTemplate, t.ID+"/") {
			tx.dropWarm(p)
		}
	}
	if t.Active, t.TaggedAt = b, at; !t.Building() {
		t.Attempt = Build{}
	}
	tx.putTemplate(t)
}

func (tx *tx) assign(t Template, tags []string, b Build, at time.Time) error {
	for _, tag := range tags {
		tagged, err := tx.tagged(t, tag, at)
		if err != nil {
			return err
		}
		tx.activate(tagged, b, at)
	}
	return nil
}

// ReserveBuild adds a reservation to the team's template of that name, which it creates with NewID
// if there is none.
type ReserveBuild struct {
	Team        string      `json:"team"`
	Name        string      `json:"name"`
	NewID       string      `json:"new_id"`
	Reservation Reservation `json:"reservation"`
	At          time.Time   `json:"at"`
}

func (c ReserveBuild) apply(tx *tx) error {
	t, ok := templates.first(tx.txn, byName, key(c.Team, c.Name))
	if !ok {
		if err := tx.view().Templates().CheckName(c.Team, c.Name, ""); err != nil {
			return err
		}
		t = Template{ID: c.NewID, Team: c.Team, Name: c.Name, CreatedAt: c.At, UpdatedAt: c.At}
	}
	t.Reservations = append(slices.Clone(t.Reservations[max(0, len(t.Reservations)+1-maxReservations):]), c.Reservation)
	tx.putTemplate(t)
	return nil
}

// StartReserved makes a reserved build the attempt of its first tag.
type StartReserved struct {
	Team       string `json:"team"`
	TemplateID string `json:"template_id"`
	Build      Build  `json:"build"`
}

// ErrNotReserved refuses to start a build that is not waiting for its steps.
var ErrNotReserved = rpc.Errorf(rpc.NotFound, "the template has no such build that waits for its steps")

func (c StartReserved) apply(tx *tx) error {
	t, err := tx.ownTemplate(c.Team, c.TemplateID)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(t.Reservations, func(r Reservation) bool { return r.BuildID == c.Build.ID })
	if i < 0 {
		return ErrNotReserved
	}
	tags := t.Reservations[i].Tags
	t.Reservations = slices.Delete(slices.Clone(t.Reservations), i, i+1)
	t.Builds, t.UpdatedAt = t.Builds+1, c.Build.StartedAt
	tx.putTemplate(t)
	// The other tags' records are made now, so that no limit can refuse the build once it is done.
	for _, tag := range slices.Backward(tags) {
		tagged, err := tx.tagged(t, tag, c.Build.StartedAt)
		if err != nil {
			return err
		}
		if tag == tags[0] {
			if err := tx.checkCircle(tagged, c.Build); err != nil {
				return err
			}
			tagged.Attempt, tagged.UpdatedAt = c.Build, c.Build.StartedAt
			tagged.Attempt.OtherTags = tags[1:]
		}
		tx.putTemplate(tagged)
	}
	return nil
}

// AssignTags points tags at the active build of the record Source.
type AssignTags struct {
	Team    string    `json:"team"`
	Source  string    `json:"source"`
	BuildID string    `json:"build_id"`
	Tags    []string  `json:"tags"`
	At      time.Time `json:"at"`
}

func (c AssignTags) apply(tx *tx) error {
	source, err := tx.ownTemplate(c.Team, c.Source)
	if err != nil {
		return err
	}
	if source.Active.ID != c.BuildID {
		return ErrBuildGone
	}
	return tx.assign(tx.view().Templates().whole(source), c.Tags, source.Active, c.At)
}

// whole returns the template that a record is a tag of, or the record itself.
func (v TemplateView) whole(t Template) Template {
	if t.Of != "" {
		t, _ = templates.first(v.txn, byID, t.Of)
	}
	return t
}

// RemoveTags deletes tags other than the default. Unknown ones are ignored.
type RemoveTags struct {
	Team       string    `json:"team"`
	TemplateID string    `json:"template_id"`
	Tags       []string  `json:"tags"`
	At         time.Time `json:"at,omitzero"`
}

func (c RemoveTags) apply(tx *tx) error {
	t, err := tx.ownTemplate(c.Team, c.TemplateID)
	if err != nil {
		return err
	}
	for tagged := range tx.view().Templates().Tags(t) {
		if tagged.ID != t.ID && slices.Contains(c.Tags, tagged.Tag()) {
			tx.rememberNames(c.At, tagged)
			if err := tx.deleteTemplate(tagged); err != nil {
				return err
			}
		}
	}
	return nil
}

// Drive is an image that a template mounts.
type Drive struct {
	Image    string `json:"image"`
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only,omitempty"`
}
