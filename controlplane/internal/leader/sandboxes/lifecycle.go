package sandboxes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/leader/vms"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
	"github.com/warren-vm/warren/internal/trace"
)

// DefaultTimeout is the time until the deadline when a caller names none.
const DefaultTimeout = 300 * time.Second

func errPaused(sb state.Sandbox) error {
	return rpc.Errorf(rpc.Conflict, "sandbox %q is paused", sb.ID)
}

// Delete ends a sandbox for good, whatever is in flight and whether or not its host is up.
func (o *Owner) Delete(team, id string) error {
	if err := o.term.View().CheckDelete(team, id); err != nil {
		return err
	}
	if err := o.term.Log.Apply(state.DeleteSandbox{Team: team, ID: id, At: term.Now()}); err != nil {
		return err
	}
	crashpoint.Reach("delete-recorded")
	o.vms.SetUnsynced(id, false)
	if sb, ok := o.term.View().SandboxByID(id); ok && sb.PausedAt.IsZero() {
		o.vms.ShutOut(sb)
	}
	return nil
}

// SetTimeout moves a sandbox's deadline, in either direction.
func (o *Owner) SetTimeout(ctx context.Context, team, id string, timeout time.Duration) (state.Sandbox, error) {
	return o.operate(ctx, team, id, func(sb state.Sandbox) error {
		if !sb.Awake() {
			return errPaused(sb)
		}
		return o.term.Log.Apply(state.SetDeadline{VM: sb.VM(), Deadline: term.Now().Add(timeout)})
	})
}

// SetEgress replaces a sandbox's outbound rules. A paused sandbox gets them when it resumes.
func (o *Owner) SetEgress(ctx context.Context, team, id string, egress state.Egress) (state.Sandbox, error) {
	return o.operate(ctx, team, id, func(sb state.Sandbox) (err error) {
		if sb.Egress = egress; sb.HasVM() {
			// Success leaves an unsynced VM so, since its host may still be unable to enforce its pool's rules or limits.
			defer func() {
				if err != nil {
					o.vms.SetUnsynced(id, true)
				}
			}()
			if err := o.vms.Update(sb); err != nil {
				return term.HostError("change the sandbox's network", sb.Host, err)
			}
		}
		return o.term.Log.Apply(state.SetEgress{VM: sb.VM(), Egress: egress})
	})
}

// Pause captures a running sandbox and ends its VM. It is rpc.Conflict if the sandbox is paused.
// waitDurable is nil if the caller has not said whether to wait for the store.
func (o *Owner) Pause(ctx context.Context, team, id string, diskOnly bool, waitDurable *bool) (state.Sandbox, error) {
	sb, err := o.term.View().Sandbox(team, id)
	if err != nil {
		return sb, err
	}
	release, err := o.reserve(sb, state.Paused)
	if err != nil {
		return state.Sandbox{}, err
	}
	defer release()
	return o.pause(ctx, team, id, diskOnly, waitDurable)
}

// pause is Pause whatever the team's quota says.
func (o *Owner) pause(ctx context.Context, team, id string, diskOnly bool, waitDurable *bool) (state.Sandbox, error) {
	wait := waitsForStore(o.term.View(), id, waitDurable)
	trace.Name(o.term.Ctx, "pause")
	sb, err := o.operate(ctx, team, id, func(sb state.Sandbox) (err error) {
		if !sb.Awake() {
			return errPaused(sb)
		}
		if c, _ := o.term.View().Capture(sb.Capture); diskOnly && !c.DiskOnly {
			// Only a running guest can flush its file systems.
			if sb, err = o.wake(ctx, sb); err != nil {
				return err
			}
		}
		return o.vms.Pause(sb, hostrpc.CaptureRequest{DiskOnly: diskOnly, Hurry: wait}, false)
	})
	// SDKs take "already paused" for success, and a call that repeats a failed one gets that answer.
	if !wait || err != nil && (!errors.Is(err, rpc.Conflict) || sb.Phase != state.Paused) {
		return sb, err
	}
	if err := o.vms.WaitDurable(ctx, sb.Capture); err != nil {
		return state.Sandbox{}, err
	}
	after, ended := o.term.View().Sandbox(team, id)
	if after.Restored.Count > sb.Restored.Count {
		return after, rpc.Errorf(rpc.Internal, "the sandbox was set back before its pause was durable: %s", after.Restored.Reason)
	}
	return after, cmp.Or(ended, err)
}

// waitsForStore reports whether a pause is answered only once it is durable. That is the default.
// The call or the sandbox's policy can turn it off, unless the other one asks for it.
func waitsForStore(view state.View, id string, asked *bool) bool {
	sb, _ := view.SandboxByID(id)
	policy := view.Pools().PolicyOf(sb.Team, sb.TemplateID)
	if asked == nil {
		return !policy.QuickPause
	}
	return *asked || policy.WaitDurable
}

// PauseAll pauses every running sandbox of every team, as before a shutdown. It returns the
// number that it paused, and the errors of the others by ID.
func (o *Owner) PauseAll(ctx context.Context, waitDurable *bool) (paused int, failed map[string]error) {
	type owned struct{ team, id string }
	byHost := map[string][]owned{}
	// Dozing sandboxes are included, or their deadlines would end them while the cluster is down.
	for sb := range o.term.View().SandboxesByDeadline() {
		byHost[sb.Host] = append(byHost[sb.Host], owned{sb.Team, sb.ID})
	}
	failed = map[string]error{}
	var mu sync.Mutex
	pause := func(sb owned) error {
		after, err := o.pause(ctx, sb.team, sb.id, false, waitDurable)
		mu.Lock()
		defer mu.Unlock()
		if err == nil {
			paused++
		} else if !errors.Is(err, rpc.NotFound) && (!errors.Is(err, rpc.Conflict) || after.Phase != state.Paused) {
			failed[sb.id] = err
		}
		return nil
	}
	var hosts sync.WaitGroup
	for host, sandboxes := range byHost {
		hosts.Go(func() {
			var g errgroup.Group
			g.SetLimit(vms.BackgroundCaptures(o.term.Fleet.Status(host).CPUs))
			for _, sb := range sandboxes {
				g.Go(func() error { return pause(sb) })
			}
			_ = g.Wait() // no goroutine returns an error
		})
	}
	hosts.Wait()
	return paused, failed
}

// Connect returns a sandbox that takes commands, and whether it had to be resumed. The deadline is
// at least timeout away. With boot, a paused sandbox starts from its disk alone.
func (o *Owner) Connect(ctx context.Context, team, id string, timeout time.Duration, boot bool) (_ state.Sandbox, resumed bool, _ error) {
	sb, err := o.operate(ctx, team, id, func(sb state.Sandbox) (err error) {
		if sb, err = o.vms.Settle(sb); err != nil {
			return err
		}
		if resumed = sb.Phase == state.Paused; resumed {
			trace.Name(o.term.Ctx, "resume")
			// To its owner a dozing sandbox runs, and a running one keeps its memory.
			return o.resume(ctx, sb, timeout, launch.Spec{Boot: boot && !sb.Dozing})
		}
		if deadline := term.Now().Add(timeout); deadline.After(sb.Deadline) {
			return o.term.Log.Apply(state.SetDeadline{VM: sb.VM(), Deadline: deadline})
		}
		return nil
	})
	return sb, resumed, err
}

// wake resumes a locked sandbox if it is dozing, and returns it.
func (o *Owner) wake(ctx context.Context, sb state.Sandbox) (state.Sandbox, error) {
	if sb.Phase != state.Paused {
		return sb, nil
	}
	if !sb.Dozing {
		return sb, errPaused(sb)
	}
	if err := o.resume(ctx, sb, 0, launch.Spec{}); err != nil {
		return sb, err
	}
	return o.term.View().Sandbox(sb.Team, sb.ID)
}

// resume starts a locked, paused sandbox from its capture. If that fails, the sandbox stays paused.
func (o *Owner) resume(ctx context.Context, sb state.Sandbox, timeout time.Duration, la launch.Spec) error {
	c, ok := o.term.View().Capture(sb.Capture)
	if !ok {
		return state.ErrStale
	}
	// To its owner a dozing sandbox runs, so a cordon must not keep it from waking.
	la.Captures, la.Near, la.OrCordoned = []state.Capture{c}, sb.Host, sb.Dozing
	err := o.rerun(ctx, sb, la, state.Snapshot{}, timeout)
	if errors.Is(err, rpc.Damaged) {
		return fmt.Errorf("%w; the sandbox stays paused, and can resume once the store has that again, "+
			`or boot from its disk if that is whole (resume it with "memory": false, or disk-only)`, err)
	}
	return err
}

// rerun gives a locked sandbox a new VM, and then stops the one that it had. For a rollback, snapshot has an ID.
func (o *Owner) rerun(ctx context.Context, old state.Sandbox, la launch.Spec, snapshot state.Snapshot, timeout time.Duration) (err error) {
	sb, run := old, state.RunSandbox{VM: old.VM(), Snapshot: snapshot.ID}
	if view := o.term.View(); snapshot.ID != "" {
		if run.Lineage, err = view.LineageOf(old.Origin).With(view.SnapshotLineage(snapshot)); err != nil {
			return err
		}
		sb.Lineage = run.Lineage
	}
	if old.Phase == state.Paused {
		unreserve, err := o.reserve(old, state.Running)
		if err != nil {
			return err
		}
		defer unreserve()
	}
	queue, cancel := context.WithTimeout(ctx, term.QueueTimeout)
	defer cancel()
	if err := o.place(queue, &sb, la); err != nil {
		return err
	}
	crashpoint.Reach("resume-started")
	if snapshot.ID != "" && old.HasVM() {
		defer o.vms.ReopenIfCurrent(old)
		if err := o.vms.Close(old); err != nil {
			o.vms.Stop(sb)
			return err
		}
	}
	run.Run, run.At = sb.Run, term.Now()
	if run.Deadline = run.At.Add(timeout); old.Awake() {
		run.Deadline = term.Latest(run.Deadline, old.Deadline)
	}
	if err := o.commit(run, sb); err != nil {
		return err
	}
	crashpoint.Reach("resume-recorded")
	if old.HasVM() {
		o.vms.Stop(old)
	}
	return nil
}

// wakeTimeout is the time that a paused sandbox gets when it is resumed without one being named.
func wakeTimeout(sb state.Sandbox) time.Duration {
	if sb.Awake() {
		return 0 // it keeps its deadline
	}
	return max(DefaultTimeout, sb.Timeout)
}

// Rollback replaces a sandbox's memory and disk with a snapshot's. Its ID, tokens and settings
// stay. If the rollback fails, the sandbox is as it was.
func (o *Owner) Rollback(ctx context.Context, team, id, snapshot string) (state.Sandbox, error) {
	return o.operate(ctx, team, id, func(sb state.Sandbox) error {
		view := o.term.View()
		s, err := view.Snapshot(team, snapshot)
		if err != nil {
			return err
		}
		// Otherwise the loss of the host could restore the very state that this undoes.
		if o.vms.LeaseFor(view, sb) > 0 {
			if err := o.vms.WaitDurable(ctx, s.Capture); err != nil {
				return err
			}
		}
		c, ok := o.term.View().Capture(s.Capture)
		if !ok {
			return state.ErrCaptureGone
		}
		return o.rerun(ctx, sb, launch.Spec{Captures: []state.Capture{c}, Near: sb.Host, OrCordoned: sb.Awake()}, s, wakeTimeout(sb))
	})
}

// Route returns a sandbox for guest traffic, once no operation is moving it. With wake, it resumes
// one that dozes or has auto-resume. If refused is its epoch, it first asks the host what became
// of that VM. The result can be in any phase, and is zero for an unknown sandbox.
func (o *Owner) Route(ctx context.Context, id string, wake bool, refused uint64) (state.Sandbox, error) {
	pausing := o.vms.NoteTraffic(id)
	sb, _ := o.term.View().SandboxByID(id)
	if sb.Phase != state.Paused && (sb.Phase != state.Running || !pausing && sb.Epoch != refused) {
		return sb, nil
	}
	// The result is the record as it was under the lock. By now the sandbox may be paused again, and
	// then its host refuses the request, which comes back here and wakes it.
	sb, err := o.operate(ctx, sb.Team, id, func(sb state.Sandbox) (err error) {
		if sb.Epoch == refused {
			if sb, err = o.vms.Settle(sb); err != nil {
				return err
			}
		}
		if sb.Displaced && !sb.Idle || sb.Phase == state.Paused && wake && (sb.Dozing || sb.AutoResume) {
			return o.resume(ctx, sb, wakeTimeout(sb), launch.Spec{})
		}
		return nil
	})
	o.vms.NoteTraffic(id)
	if errors.Is(err, rpc.NotFound) {
		sb, _ = o.term.View().SandboxByID(id)
		return sb, nil
	}
	return sb, err
}

// expireSandboxes is the duty that acts on deadlines.
func (o *Owner) expireSandboxes(view state.View, at time.Time) time.Time {
	for sb := range view.SandboxesByDeadline() {
		switch {
		case sb.Deadline.After(at):
			return sb.Deadline
		case term.OfFormerCluster(view, sb.Epoch):
		case sb.AutoPause && sb.HasVM():
			o.vms.CaptureInBackground("expire", sb, o.expire)
		default:
			o.vms.InBackground("expire", sb.ID, o.expire)
		}
	}
	return time.Time{}
}

func (o *Owner) expire(sb state.Sandbox) error {
	switch {
	case !sb.Awake() || sb.Deadline.After(term.Now()):
		return nil
	case sb.AutoPause:
		return o.vms.Pause(sb, hostrpc.CaptureRequest{DiskOnly: sb.AutoPauseDiskOnly}, false)
	}
	return o.vms.End(sb, state.TimedOut, "it reached its deadline")
}

// wakeDisplaced is the duty that resumes the sandboxes that had to leave their hosts.
func (o *Owner) wakeDisplaced(view state.View, _ time.Time) time.Time {
	for sb := range view.Displaced() {
		o.vms.InBackground("wake", sb.ID, func(sb state.Sandbox) error {
			if !sb.Displaced {
				return nil
			}
			return o.resume(o.term.Ctx, sb, 0, launch.Spec{Unhurried: sb.Idle})
		})
	}
	return time.Time{}
}
