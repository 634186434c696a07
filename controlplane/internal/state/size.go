package state

import (
	"cmp"
	"fmt"
	"iter"
	"slices"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// This file keeps sized captures: an image's disk or a template's build, booted at a size that a
// create asked for. They have no record besides the capture's own, since there can be millions. One is
// kept until it is evicted, or until no image and no template has the capture that it was booted from.

// MaxSizes bounds the sizes that one team keeps of one image or build. Changing it changes what a stored log means.
const MaxSizes = 16

const bySize = "size"

// ErrSourceGone refuses a sized capture whose image or build is no longer kept.
var ErrSourceGone = rpc.Errorf(rpc.Busy, "the template or image was deleted or replaced while it was being prepared")

func sizeKey(source, team string, m hostrpc.Machine) string {
	return fmt.Sprintf("%s/%s/%d.%d.%d", source, team, m.CPUs, m.MemoryMiB, m.DiskMiB)
}

func (c *Capture) sizeKeys() []string {
	if c.SizeOf == "" {
		return nil
	}
	return []string{sizeKey(c.SizeOf, c.Team, c.Machine)}
}

func (c *Capture) useKeys() []string {
	if c.SizeOf == "" {
		return nil
	}
	return []string{fmt.Sprintf("%012d", c.Used)}
}

// Sized returns the team's captures of the source at one size: one or more for each class of host.
func (v View) Sized(source, team string, m hostrpc.Machine) []Capture {
	return slices.Collect(captures.where(v.txn, bySize, sizeKey(source, team, m)))
}

// SizedByUse yields all sized captures, the least recently used first.
func (v View) SizedByUse() iter.Seq[Capture] { return captures.under(v.txn, byUse, "") }

// IsSource reports whether an image or a template has the capture, so that it can have sized captures.
func (v View) IsSource(id string) bool {
	c, ok := v.Capture(id)
	return ok && (v.Images().holds(c) || templates.has(v.txn, byCapture, id))
}

// evictSized leaves the capture to the sandboxes and snapshots that have it, if any.
func (tx *tx) evictSized(c Capture) {
	c.SizeOf, c.Used = "", 0
	captures.put(tx.txn, c)
	tx.dropped = append(tx.dropped, c.ID)
}

// evictSizesIfGone evicts the sized captures of a capture that is no longer a source.
func (tx *tx) evictSizesIfGone(source string) {
	if captures.has(tx.txn, bySize+asPrefix, source+"/") && !tx.view().IsSource(source) {
		for c := range captures.under(tx.txn, bySize, source+"/") {
			tx.evictSized(c)
		}
	}
}

// evictSizesOf evicts the team's sized captures, which can be of templates that it does not own.
func (tx *tx) evictSizesOf(team string) {
	for c := range tx.view().SizedByUse() {
		if c.Team == team {
			tx.evictSized(c)
		}
	}
}

// AddSizedCapture records a sized capture. Past MaxSizes, the least recently used size makes room.
type AddSizedCapture struct {
	Capture Capture `json:"capture"`
}

func (c AddSizedCapture) apply(tx *tx) error {
	added := c.Capture
	if team, _ := teams.first(tx.txn, byID, added.Team); team.Deleted {
		return notFound("team", added.Team)
	}
	if !tx.view().IsSource(added.SizeOf) {
		return ErrSourceGone
	}
	others := slices.Collect(captures.under(tx.txn, bySize, key(added.SizeOf, added.Team, "")))
	slices.SortStableFunc(others, func(a, b Capture) int { return cmp.Or(cmp.Compare(b.Used, a.Used), b.CreatedAt.Compare(a.CreatedAt)) })
	kept := map[hostrpc.Machine]bool{added.Machine: true}
	for _, other := range others {
		if len(kept) < MaxSizes {
			kept[other.Machine] = true
		}
		if !kept[other.Machine] {
			tx.evictSized(other)
		}
	}
	// Nothing starts any more from what AddImageCapture recorded.
	source, _ := tx.view().Capture(added.SizeOf)
	_, unsized := tx.view().Images().Captures(source.Image)
	for _, old := range unsized {
		old.Image = ""
		tx.addCapture(old)
	}
	tx.addCapture(added)
	return nil
}

// TouchSizedCaptures records a use of those of the captures that are not evicted.
type TouchSizedCaptures struct {
	IDs []string `json:"ids"`
	At  int64    `json:"at"`
}

func (c TouchSizedCaptures) apply(tx *tx) error {
	for _, id := range c.IDs {
		if sized, _ := tx.view().Capture(id); sized.SizeOf != "" {
			sized.Used = max(sized.Used, c.At)
			captures.put(tx.txn, sized)
		}
	}
	return nil
}

// EvictSizedCaptures evicts sized captures. Their sandboxes live on. Other captures are ignored.
type EvictSizedCaptures struct {
	IDs []string `json:"ids"`
}

func (c EvictSizedCaptures) apply(tx *tx) error {
	for _, id := range c.IDs {
		if sized, _ := tx.view().Capture(id); sized.SizeOf != "" {
			tx.evictSized(sized)
		}
	}
	return nil
}
