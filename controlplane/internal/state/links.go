package state

import (
	"slices"
	"strings"
)

// Links names the registries from which a capture's disks are read, because they descend from overlaybd
// images. Spaces separate the names. The zero value says that this was not recorded, so any may be.
type Links string

// NoLinks is for a capture that needs no registry.
const NoLinks Links = "-"

// Plus returns the links of a capture that has the disks of both.
func (l Links) Plus(other Links) Links {
	switch {
	case l == "" || other == "":
		return ""
	case l == NoLinks:
		return other
	case other == NoLinks:
		return l
	}
	all := strings.Fields(string(l + " " + other))
	slices.Sort(all)
	return Links(strings.Join(slices.Compact(all), " "))
}

// MayRead reports whether the capture can need the registry.
func (l Links) MayRead(registry string) bool {
	return l == "" || l != NoLinks && slices.Contains(strings.Fields(string(l)), registry)
}

// LinksOf returns the links of a capture. One that all teams share has none.
func (v ImageView) LinksOf(capture string) Links {
	c, _ := View(v).Capture(capture)
	if c.Team == SystemTeam {
		return NoLinks
	}
	return c.Links
}

// inheritLinks gives a sandbox's capture, which begins on a host, the links of the one that it follows.
// A build can add drives, so its captures bring their own.
func (tx *tx) inheritLinks(c Capture) Capture {
	if c.Links == "" && !c.Durable() {
		parent, _ := tx.view().Capture(c.Parent)
		c.Links = parent.Links
	}
	return c
}
