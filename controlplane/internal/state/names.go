package state

import (
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/contract/imageref"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// This file tells the names of templates from those of images. "node:v1" can be either, and a name
// that a team has given to a template must never fetch whatever a registry has under it.

// MaxFormerNames is for one team. Changing it changes what a stored log means.
const MaxFormerNames = 10000

// formerName is a name, with its tag if it had one, that a template has lost by a delete or a rename.
type formerName struct {
	Team string `json:"team"`
	Name string `json:"name"`
	// Image is the image that the template was made of, if its recipe named one.
	Image string    `json:"image,omitempty"`
	At    time.Time `json:"at"`
}

var formerNames = table[formerName]{name: "former_name", id: func(n *formerName) string { return key(n.Team, n.Name) },
	indexes: map[string]func(*formerName) []string{
		byEnd: func(n *formerName) []string { return keyIf(true, n.Team, timeKey(n.At)) },
	}}

// rememberNames records the names that the templates are about to lose. The team's oldest make room.
// Commands that were logged without a time record nothing.
func (tx *tx) rememberNames(at time.Time, lost ...Template) {
	if at.IsZero() || len(lost) == 0 {
		return
	}
	for _, t := range lost {
		formerNames.put(tx.txn, formerName{Team: t.Team, Name: t.Name, Image: t.InForce().Recipe.Image, At: at})
	}
	tx.forgetNames(lost[0].Team, MaxFormerNames)
}

// forgetNames leaves the team its newest former names.
func (tx *tx) forgetNames(team string, keep int) {
	for n := range formerNames.from(tx.txn, byEnd, key(team, "~"), false) {
		if n.Team != team {
			return
		}
		if keep--; keep < 0 {
			formerNames.delete(tx.txn, n)
		}
	}
}

// templateNamed reports whether a template of the team's has or had exactly that name or ID, and
// returns the image that it was made of.
func (v TemplateView) templateNamed(team, name string) (image string, ok bool) {
	if t, err := v.Find(team, name); err == nil {
		return t.InForce().Recipe.Image, true
	}
	n, ok := formerNames.first(v.txn, byID, key(team, name))
	return n.Image, ok
}

// PlainName removes what E2B's clients may put around a template's or a snapshot's name: the team
// and the implied tag.
func PlainName(team, ref string) string {
	if plain := strings.TrimSuffix(strings.TrimPrefix(ref, team+"/"), ":"+DefaultTag); plain != "" {
		return plain
	}
	return ref
}

// NamesImage reports whether a sandbox's source is an image. It must be written as only an image can
// be, and must not be any tag of a snapshot, or of a template that the team has or had.
func (v TemplateView) NamesImage(team, source string) bool {
	if !imageref.Unmistakable(source) {
		return false
	}
	if plain := PlainName(team, source); !strings.ContainsAny(plain, "/@") {
		name, _, _ := strings.Cut(plain, ":")
		_, isTemplate := v.templateNamed(team, name)
		_, isTag := v.templateNamed(team, plain)
		_, noSnapshot := View(v).Snapshot(team, name)
		return !isTemplate && !isTag && noSnapshot != nil
	}
	return true
}

// SourceNotFound is the error for a source that is no template, no snapshot and no image.
func SourceNotFound(source string) error {
	ref, err := imageref.Parse(source)
	if err != nil || !imageref.Unmistakable(source) {
		return notFound("template", source)
	}
	return rpc.Errorf(rpc.NotFound, "template %q was not found. No registry was asked, since the name is or was that of a template or a snapshot; "+
		"for the image, write %q", source, ref.String())
}

// CheckBuildImage refuses an image for t's build if it is written exactly as another template is or
// was named. A template that was made of that very image leaves no doubt, and does not count.
func (v TemplateView) CheckBuildImage(t Template, image string) error {
	ref, err := imageref.Parse(image)
	if err != nil {
		return nil //nolint:nilerr // the pull says what is wrong with it
	}
	name := PlainName(t.Team, image)
	if own, err := v.Find(t.Team, name); err == nil && (own.ID == t.ID || v.whole(own).ID == v.whole(t).ID && own.InForce().ID == "") {
		return nil // it is the template that is being built, or a tag of that which has no build
	}
	madeOf, isTemplate := v.templateNamed(t.Team, name)
	if same, _ := imageref.Parse(madeOf); !isTemplate || same == ref {
		return nil
	}
	return rpc.Errorf(rpc.Invalid, "%q is or was the name of a template, so no registry was asked for it. For the image, write %q. "+
		"To start from the template, use from_template, or %q in a Dockerfile", image, ref.String(), "template:"+name)
}
