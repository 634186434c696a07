// Package sizes boots images and templates at the sizes that creates ask for, and evicts the captures
// of sizes that nobody uses. An image is only a disk, so each of its sizes is made here. A template's
// own size is its build's.
package sizes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/hostwork"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// MaxRounds bounds how often a create starts over because its capture was evicted or refused.
const MaxRounds = 4

// Owner is safe for concurrent use.
type Owner struct {
	term  *term.Term
	loads *launch.LoadFailures
	work  *hostwork.Owner
	*shared
}

type shared struct {
	// keep is how long an unused size stays.
	keep time.Duration
	// locks has one for each size that is being booted.
	locks term.Locks

	mu        sync.Mutex
	preparing map[Subject]*preparation
}

// New returns an owner that needs Bind. It evicts a size that was not used for as long as keep.
func New(keep time.Duration) Owner {
	return Owner{shared: &shared{keep: keep, preparing: map[Subject]*preparation{}}}
}

// Bind sets the term that this copy of the owner works in, and the owners that it calls.
func (o *Owner) Bind(t *term.Term, loads *launch.LoadFailures, work *hostwork.Owner) {
	o.term, o.loads, o.work = t, loads, work
}

// Duties returns what runs for as long as the term lasts.
func (o *Owner) Duties() []func() {
	return []func(){o.term.Duty(min(time.Minute, max(TouchInterval(o.keep), 10*time.Millisecond)), o.evictUnused)}
}

// Apply returns the machine that a create gets from a source, which name names in errors. A zero field
// of asked keeps the source's own value.
func Apply(name string, own, asked hostrpc.Machine) (hostrpc.Machine, error) {
	m := hostrpc.Machine{CPUs: cmp.Or(asked.CPUs, own.CPUs), MemoryMiB: cmp.Or(asked.MemoryMiB, own.MemoryMiB), DiskMiB: cmp.Or(asked.DiskMiB, own.DiskMiB)}
	if m.DiskMiB < own.DiskMiB {
		return m, rpc.Errorf(rpc.Invalid, "disk_mb is %d, and cannot be less than the %d MiB of %s", m.DiskMiB, own.DiskMiB, name)
	}
	return m, nil
}

// Differs reports whether a create asks for another size than the machine's.
func Differs(own, asked hostrpc.Machine) bool {
	m, _ := Apply("", own, asked)
	return m != own
}

// Describe words a machine's size.
func Describe(m hostrpc.Machine) string {
	return fmt.Sprintf("%d CPUs, %d MiB of memory and %d MiB of disk", m.CPUs, m.MemoryMiB, m.DiskMiB)
}

// Resize calls start with the source at another size than its own, which it first boots if need be. It
// calls start again if no host can restore that. It returns state.ErrSourceGone if the template was
// rebuilt or deleted meanwhile.
func (o *Owner) Resize(queue context.Context, team string, src launch.Source, asked hostrpc.Machine, start func(launch.Source) error) error {
	b, err := o.bootOf(team, src, asked)
	if err != nil {
		return err
	}
	subject := Subject{Team: team, Source: b.From.ID + " " + b.Selector.String(), Size: b.Traits.Machine}
	for range MaxRounds {
		if src.Spec = o.Find(b); len(src.Captures) > 0 {
			if err := start(src); !errors.Is(err, launch.ErrOtherClass) && !src.Outdated(o.term.View(), err) {
				return err
			}
		}
		if err := o.Await(queue, subject, b.String(), func() error { return o.Capture(b) }); err != nil {
			return err
		}
	}
	return rpc.Errorf(rpc.Busy, "%s was evicted each time before it could start", b)
}

func (o *Owner) bootOf(team string, src launch.Source, asked hostrpc.Machine) (b Boot, err error) {
	t, from := src.Template, src.Captures[0]
	if t.ID == "" {
		return b, rpc.Errorf(rpc.Invalid, "snapshot %q has %s, and starts only at that size. For another size, build a template from it",
			cmp.Or(src.Snapshot.Name, src.Snapshot.ID), Describe(from.Machine))
	}
	view := o.term.View()
	b = Boot{
		Team: team, Name: fmt.Sprintf("template %q", t.Name), From: from, Traits: t.Active.Traits,
		Egress:   launch.NarrowEgress(view, team, src.Lineage, hostrpc.Egress{}),
		Selector: launch.SelectorFor(view, team, src.OriginAt(o.term.NewEpoch()).Lineage),
	}
	if asked.MemoryMiB > from.Machine.MemoryMiB {
		b.HostMemoryMiB = asked.MemoryMiB
	}
	switch most := t.Active.Recipe.MaxSize; {
	case most.CPUs > 0 && asked.CPUs > most.CPUs:
		return b, rpc.Errorf(rpc.Invalid, "%s was built for at most %d CPUs, and the create asks for %d", b.Name, most.CPUs, asked.CPUs)
	case most.MemoryMiB > 0 && asked.MemoryMiB > most.MemoryMiB:
		return b, rpc.Errorf(rpc.Invalid, "%s was built for at most %d MiB of memory, and the create asks for %d", b.Name, most.MemoryMiB, asked.MemoryMiB)
	}
	b.Traits.Machine, err = Apply(b.Name, from.Machine, asked)
	return b, err
}
