package sizes

import (
	"context"
	"fmt"
	"slices"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/leader/hostwork"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Boot describes one size of an image or of a template's build.
type Boot struct {
	Team string
	// Name is for errors, as `template "web"`.
	Name string
	// From is the image's disk, or the build's first capture.
	From state.Capture
	// Traits hold the size, and what runs before the capture. Egress binds that.
	Traits state.Traits
	Egress hostrpc.Egress
	// Selector and HostMemoryMiB are the labels and the least memory that a host must have.
	Selector      hostrpc.Labels
	HostMemoryMiB int
}

func (b Boot) String() string { return b.Name + " with " + Describe(b.Traits.Machine) }

func (b Boot) suits(h fleet.Status) bool {
	return h.Class.Arch == b.From.Class.Arch && h.Suits(b.Selector) && b.fits(h)
}

// fits reports whether the host could run the size if it ran nothing else.
func (b Boot) fits(h fleet.Status) bool {
	return h.MemoryMiB >= b.HostMemoryMiB && (h.MaxCommittedMiB == 0 || h.MaxCommittedMiB >= b.Traits.Machine.MemoryMiB)
}

// Find returns how to start the size, with no captures if it has none. It counts as a use.
func (o *Owner) Find(b Boot) launch.Spec {
	booted := o.term.View().Sized(b.From.ID, b.Team, b.Traits.Machine)
	o.touch(booted)
	return launch.Spec{Captures: booted, Replaceable: true, Shared: true, HostMemoryMiB: b.HostMemoryMiB}
}

// Check refuses a size that could never start, however many sandboxes ended, because it exceeds the
// team's whole quota or the memory of every host. It does not need b.From.
func (o *Owner) Check(b Boot) error {
	view := o.term.View()
	sb := state.Sandbox{Phase: state.Running, Run: state.Run{Machine: b.Traits.Machine}}
	if err := view.Teams().CheckQuota(b.Team, state.Usage{}.Plus(-1, view.Teams().Usage(b.Team)), sb.Usage()); err != nil {
		return err
	}
	var largest fleet.Status
	for host := range view.Hosts().All() {
		switch h := o.term.Fleet.Status(host.ID); {
		case h.Gone():
		case h.SeenAt.IsZero(): // a new leader does not know its size yet
			return nil
		case !h.Suits(b.Selector):
		case b.fits(h):
			return nil
		case h.MemoryMiB > largest.MemoryMiB:
			largest = h
		}
	}
	if largest.ID == "" {
		return nil // a host may yet come
	}
	limit := ""
	if largest.MemoryMiB >= b.HostMemoryMiB {
		limit = fmt.Sprintf(", and its --overcommit allows %d MiB", largest.MaxCommittedMiB)
	}
	return rpc.Errorf(rpc.Invalid, "no host is large enough for %d MiB of memory: the largest that may run %s has %d MiB%s",
		b.Traits.Machine.MemoryMiB, b.Name, largest.MemoryMiB, limit)
}

// Capture gives the size a capture that some ready host can restore, unless it has one. It returns
// state.ErrSourceGone, and abandons the boot, once no image or template has b.From.
func (o *Owner) Capture(b Boot) error {
	isSource := func(view state.View) bool { return view.IsSource(b.From.ID) }
	err := o.term.While(isSource, func(ctx context.Context) error { return o.capture(ctx, b) })
	if !isSource(o.term.View()) {
		return state.ErrSourceGone
	}
	return err
}

func (o *Owner) capture(ctx context.Context, b Boot) error {
	if err := o.Check(b); err != nil {
		return err
	}
	unlock, err := o.locks.Lock(ctx, o.term, fmt.Sprint(b.Team, " ", b.From.ID, b.Traits.Machine))
	if err != nil {
		return err
	}
	defer unlock()
	waiting, cancel := context.WithTimeout(ctx, term.QueueTimeout)
	defer cancel()
	best, err := o.term.AwaitHost(waiting, b.suits)
	if err != nil {
		return rpc.Errorf(rpc.Unavailable, "no %s host is ready that can boot %s", b.From.Class.Arch, b)
	}
	booted := o.term.View().Sized(b.From.ID, b.Team, b.Traits.Machine)
	hosts := append([]fleet.Status{best}, slices.DeleteFunc(o.term.Fleet.Ready(), func(h fleet.Status) bool { return !b.suits(h) })...)
	if slices.ContainsFunc(hosts, func(h fleet.Status) bool {
		return slices.ContainsFunc(booted, func(c state.Capture) bool { return c.Class == h.Class && !o.loads.Has(c.ID, h.ID) })
	}) {
		return nil
	}
	mayCapture := func(h fleet.Status) bool { return b.suits(h) && o.loads.MayCapture(booted, h) }
	if !slices.ContainsFunc(hosts, mayCapture) {
		return o.loads.GiveUp(booted)
	}
	// At a size that is too small, the wait for systemd or a ready command can take minutes, and that
	// must leave permits for builds and for other teams.
	party := term.Party{Team: b.Team, Slow: b.Traits.ReadyCommand != "" || b.Traits.Init == hostrpc.InitSystemd}
	req := hostwork.ForTemplate(hostrpc.BuildRequest{From: b.From.ID, Egress: b.Egress}, b.Traits)
	return o.work.Build(ctx, mayCapture, party, req, nil, func(host fleet.Status, c state.Capture, result hostrpc.BuildResult) error {
		if result.Failure != "" {
			return rpc.Errorf(rpc.Invalid, "%s does not boot: %s", b, result.Failure)
		}
		c.SizeOf, c.Used = b.From.ID, c.CreatedAt.Unix()
		o.loads.NoteCapture(booted, c, host.ID)
		return o.term.Log.Apply(state.AddSizedCapture{Capture: c})
	})
}
