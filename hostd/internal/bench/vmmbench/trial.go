package vmmbench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/vm/vmm/guestmem"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/tinyguest"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/machine/quiet"
	"github.com/warren-vm/warren/internal/trace"
)

// side is Warren or the floor. It runs one VM at a time.
type side interface {
	boot(ctx context.Context, m hostrpc.Machine) (*guest, error)
	// prepare does, untimed, what the side would have done before the restore is asked for.
	prepare(ctx context.Context, from saved) error
	restore(ctx context.Context, from saved) (*guest, error)
	// capture returns the capture's name, and how long the guest was stopped.
	capture(ctx context.Context, kind captureKind) (name string, stopped time.Duration, err error)
	// finish does, untimed, what follows from the captures so far.
	finish(ctx context.Context) error
	// destroy ends the VM, if there is one.
	destroy() error
	// discard drops captures that are needed no more.
	discard(ctx context.Context, names []string) error
}

type captureKind int

const (
	template   captureKind = iota
	pause                  // after which the guest stays stopped
	checkpoint             // after which it runs on
)

// saved is a capture, and how to talk to its restores.
type saved struct {
	name  string
	kind  captureKind
	guest tinyguest.Guest
}

// The rounds in which the guest writes to its pages.
const (
	inTemplate = iota
	afterStart
	afterResume
	afterCheckpoint // to a MiB of them
	afterLastResume
)

// trial is the life of one guest.
type trial struct {
	side         side
	machine      hostrpc.Machine
	pages, onMiB tinyguest.Pattern
	guest        *guest
	captures     []string
	result       floorrpc.TinyResult
}

func newTrial(s side, c floorrpc.TinyCase) *trial {
	return &trial{
		side: s, machine: hostrpc.Machine{CPUs: 1, MemoryMiB: c.GuestMiB, DiskMiB: diskMiB},
		pages: tinyguest.Pattern{First: tinyguest.FirstPage, Runs: c.Runs, RunPages: c.RunPages, GapPages: c.GapPages},
		onMiB: tinyguest.Pattern{First: tinyguest.FirstPage, Runs: 128, RunPages: 2, GapPages: 6},
	}
}

func (t *trial) makeTemplate(ctx context.Context) (made saved, err error) {
	defer func() { err = errors.Join(err, t.side.destroy()) }()
	if t.guest, err = t.side.boot(ctx, t.machine); err != nil {
		return made, err
	}
	if err := errors.Join(t.guest.AwaitBoot(ctx), t.guest.Write(ctx, t.pages, inTemplate)); err != nil {
		return made, err
	}
	made, err = t.capture(ctx, "template", template)
	t.captures, t.result = nil, floorrpc.TinyResult{} // it is no part of the trial
	return made, err
}

func (t *trial) run(ctx context.Context, from saved) (err error) {
	defer func() { err = errors.Join(err, t.side.destroy(), t.side.discard(ctx, t.captures)) }()
	if err := t.warm(ctx, from); err != nil {
		return fmt.Errorf("warm the template: %w", err)
	}
	if err := t.restore(ctx, "start", from, afterStart, inTemplate); err != nil {
		return err
	}
	if from, err = t.capture(ctx, "pause", pause); err != nil {
		return err
	}
	if err := t.restore(ctx, "resume", from, afterResume, afterStart); err != nil {
		return err
	}
	if _, err = t.capture(ctx, "checkpoint", checkpoint); err != nil {
		return err
	}
	if err := t.guest.Write(ctx, t.onMiB, afterCheckpoint); err != nil {
		return err
	}
	if from, err = t.capture(ctx, "repeat", checkpoint); err != nil {
		return err
	}
	// No slot is prepared for a checkpoint, so this times a restore from scratch.
	if err := t.restore(ctx, "unprepared_resume", from, afterLastResume, afterResume); err != nil {
		return err
	}
	return t.guest.Check(ctx, t.onMiB, afterCheckpoint)
}

// warm has a sibling read the template's pages. The floor's tmpfs keeps them in memory for good, and so does the
// page cache of a host on which the template is in use.
func (t *trial) warm(ctx context.Context, template saved) error {
	if err := t.side.prepare(ctx, template); err != nil {
		return err
	}
	sibling, err := t.side.restore(ctx, template)
	if err != nil {
		return err
	}
	return sibling.Check(ctx, t.pages, inTemplate)
}

// restore times a restore until the guest has written to its pages. The guest then checks an earlier round.
func (t *trial) restore(ctx context.Context, step string, from saved, write, check int) (err error) {
	t.guest = nil
	if err := errors.Join(t.side.destroy(), t.side.prepare(ctx, from)); err != nil {
		return err
	}
	t.settle(ctx)
	traced, began := trace.Start(ctx), time.Now()
	if t.guest, err = t.side.restore(traced, from); err == nil {
		err = t.guest.Write(ctx, t.pages, write)
	}
	trace.Mark(traced, "guest")
	if t.record(traced, step, time.Since(began)); err == nil {
		err = t.guest.Check(ctx, t.pages, check)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", step, err)
	}
	return nil
}

// capture times a pause until its capture is committed, and a checkpoint while the guest is stopped.
func (t *trial) capture(ctx context.Context, step string, kind captureKind) (saved, error) {
	t.settle(ctx)
	traced, began := trace.Start(ctx), time.Now()
	name, stopped, err := t.side.capture(traced, kind)
	if err != nil {
		return saved{}, fmt.Errorf("%s: %w", step, err)
	}
	if kind == checkpoint {
		t.record(traced, step+"_call", time.Since(began))
		t.record(ctx, step, stopped)
	} else {
		t.record(traced, step, time.Since(began))
	}
	t.captures = append(t.captures, name)
	defer t.guest.freeze()()
	return saved{name: name, kind: kind, guest: t.guest.Guest}, t.side.finish(ctx)
}

func (t *trial) record(ctx context.Context, step string, elapsed time.Duration) {
	_, phases := trace.Result(ctx)
	t.result.Steps = append(t.result.Steps, floorrpc.TinyStep{Name: step, Elapsed: elapsed, Phases: phases})
}

func (t *trial) settle(ctx context.Context) {
	if t.guest != nil {
		defer t.guest.freeze()()
	}
	if !quiet.Await(ctx) {
		t.result.BusyStarts++
	}
	allowHugePages()
	quiet.WarmFreePages(min(4*t.changedBytes(), t.changedBytes()+256<<20))
}

func (t *trial) changedBytes() int { return t.pages.Runs * t.pages.RunPages * guestmem.PageBytes }

// allowHugePages undoes the PR_SET_THP_DISABLE that vmm.Launch sets on this process, which the next VMM would inherit.
func allowHugePages() { _ = unix.Prctl(unix.PR_SET_THP_DISABLE, 0, 0, 0, 0) }
