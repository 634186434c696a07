package leader

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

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
func (l *Leader) Delete(team, id string) error {
	if err := l.store.View().CheckDelete(team, id); err != nil {
		return err
	}
	if err := l.log.Apply(state.DeleteSandbox{Team: team, ID: id, At: now()}); err != nil {
		return err
	}
	crashpoint.Reach("delete-recorded")
	l.setUnsynced(id, false)
	if sb, ok := l.store.View().SandboxByID(id); ok && sb.PausedAt.IsZero() {
		l.stop(sb)
	}
	return nil
}

// SetTimeout moves a sandbox's deadline, in either direction.
func (l *Leader) SetTimeout(ctx context.Context, team, id string, timeout time.Duration) (state.Sandbox, error) {
	return l.operate(ctx, team, id, func(sb state.Sandbox) error {
		if !sb.Awake() {
			return errPaused(sb)
		}
		return l.log.Apply(state.SetDeadline{VM: sb.VM(), Deadline: now().Add(timeout)})
	})
}

// SetEgress replaces a sandbox's outbound rules. A paused sandbox gets them when it resumes.
func (l *Leader) SetEgress(ctx context.Context, team, id string, egress state.Egress) error {
	_, err := l.operate(ctx, team, id, func(sb state.Sandbox) (err error) {
		if sb.Egress = egress; sb.HasVM() {
			defer func() { l.setUnsynced(id, err != nil) }()
			if _, err := call(l, sb.Host, hostrpc.Update, hostrpc.UpdateRequest{VM: sb.VM(), Settings: l.settingsOf(sb)}); err != nil {
				return hostError("change the sandbox's network", sb.Host, err)
			}
		}
		return l.log.Apply(state.SetEgress{VM: sb.VM(), Egress: egress})
	})
	return err
}

func (l *Leader) setUnsynced(id string, unsynced bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if unsynced {
		l.unsynced[id] = true
	} else {
		delete(l.unsynced, id)
	}
}

// Pause captures a running sandbox and ends its VM. It is rpc.Conflict if the sandbox is paused.
// waitDurable is nil if the caller has not said whether to wait for the store.
func (l *Leader) Pause(ctx context.Context, team, id string, diskOnly bool, waitDurable *bool) (state.Sandbox, error) {
	wait := waitsForStore(l.store.View(), id, waitDurable)
	trace.Name(l.ctx, "pause")
	sb, err := l.operate(ctx, team, id, func(sb state.Sandbox) (err error) {
		if !sb.Awake() {
			return errPaused(sb)
		}
		if c, _ := l.store.View().Capture(sb.Capture); diskOnly && !c.DiskOnly {
			// Only a running guest can flush its file systems.
			if sb, err = l.wake(ctx, sb); err != nil {
				return err
			}
		}
		return l.pause(sb, hostrpc.CaptureRequest{DiskOnly: diskOnly, Hurry: wait}, false)
	})
	// SDKs take "already paused" for success, and a call that repeats a failed one gets that answer.
	if !wait || err != nil && (!errors.Is(err, rpc.Conflict) || sb.Phase != state.Paused) {
		return sb, err
	}
	if err := l.waitDurable(ctx, sb.Capture); err != nil {
		return state.Sandbox{}, err
	}
	after, ended := l.store.View().Sandbox(team, id)
	if after.Restored.Count > sb.Restored.Count {
		return after, rpc.Errorf(rpc.Internal, "the sandbox was set back before its pause was durable: %s", after.Restored.Reason)
	}
	return after, cmp.Or(ended, err)
}

// waitsForStore reports whether a pause is answered only once it is durable. It is, unless the call
// or the sandbox's policy says no and the other does not say yes.
func waitsForStore(view state.View, id string, asked *bool) bool {
	sb, _ := view.SandboxByID(id)
	policy := view.PolicyOf(sb.Team, sb.TemplateID)
	if asked == nil {
		return !policy.QuickPause
	}
	return *asked || policy.WaitDurable
}

// pause is the one path of every pause: by hand, by deadline, by policy and before a shutdown.
// The sandbox is locked and awake.
func (l *Leader) pause(sb state.Sandbox, req hostrpc.CaptureRequest, dozing bool) error {
	if sb.Phase == state.Paused {
		return l.log.Apply(state.KeepPaused{VM: sb.VM()})
	}
	release, _ := l.traffic.hold(sb.ID)
	defer release()
	req.Pause, req.Soon = true, true
	c, err := l.capture(sb, req)
	if err != nil {
		return err
	}
	crashpoint.Reach("pause-captured")
	return l.recordPause(sb, state.PauseSandbox{Capture: c, Dozing: dozing})
}

func (l *Leader) recordPause(sb state.Sandbox, c state.PauseSandbox) error {
	c.VM = sb.VM()
	if err := l.commit(c); err != nil {
		return err
	}
	crashpoint.Reach("pause-recorded")
	l.stopLater(sb.Host, sb.VM())
	return nil
}

// PauseAll pauses every running sandbox of every team, as before a shutdown. It returns the
// number that it paused, and the errors of the others by ID.
func (l *Leader) PauseAll(ctx context.Context, waitDurable *bool) (paused int, failed map[string]error) {
	failed = map[string]error{}
	var mu sync.Mutex
	var g errgroup.Group
	g.SetLimit(maxBackgroundCaptures)
	view := l.store.View()
	// Dozing sandboxes are included, or their deadlines would end them while the cluster is down.
	for sb := range view.SandboxesByDeadline() {
		g.Go(func() error {
			after, err := l.Pause(ctx, sb.Team, sb.ID, false, waitDurable)
			mu.Lock()
			defer mu.Unlock()
			if err == nil {
				paused++
			} else if !errors.Is(err, rpc.NotFound) && (!errors.Is(err, rpc.Conflict) || after.Phase != state.Paused) {
				failed[sb.ID] = err
			}
			return nil
		})
	}
	_ = g.Wait() // no goroutine returns an error
	return paused, failed
}

// Connect returns a sandbox that takes commands, and whether it had to be resumed. The deadline is
// at least timeout away. With boot, a paused sandbox starts from its disk alone.
func (l *Leader) Connect(ctx context.Context, team, id string, timeout time.Duration, boot bool) (_ state.Sandbox, resumed bool, _ error) {
	sb, err := l.operate(ctx, team, id, func(sb state.Sandbox) (err error) {
		if sb, err = l.settle(sb); err != nil {
			return err
		}
		if resumed = sb.Phase == state.Paused; resumed {
			trace.Name(l.ctx, "resume")
			// To its owner a dozing sandbox runs, and a running one keeps its memory.
			return l.resume(ctx, sb, timeout, launch{boot: boot && !sb.Dozing})
		}
		if deadline := now().Add(timeout); deadline.After(sb.Deadline) {
			return l.log.Apply(state.SetDeadline{VM: sb.VM(), Deadline: deadline})
		}
		return nil
	})
	return sb, resumed, err
}

// wake resumes a locked sandbox if it is dozing, and returns it.
func (l *Leader) wake(ctx context.Context, sb state.Sandbox) (state.Sandbox, error) {
	if sb.Phase != state.Paused {
		return sb, nil
	}
	if !sb.Dozing {
		return sb, errPaused(sb)
	}
	if err := l.resume(ctx, sb, 0, launch{}); err != nil {
		return sb, err
	}
	return l.store.View().Sandbox(sb.Team, sb.ID)
}

// resume starts a locked, paused sandbox from its capture. If that fails, the sandbox stays paused.
func (l *Leader) resume(ctx context.Context, sb state.Sandbox, timeout time.Duration, la launch) error {
	c, ok := l.store.View().Capture(sb.Capture)
	if !ok {
		return state.ErrStale
	}
	// To its owner a dozing sandbox runs, so a cordon must not keep it from waking.
	la.captures, la.near, la.orCordoned = []state.Capture{c}, sb.Host, sb.Dozing
	err := l.rerun(ctx, sb, la, state.Snapshot{}, timeout)
	if errors.Is(err, rpc.Damaged) {
		return fmt.Errorf("%w; the sandbox stays paused, and can resume once the store has that again, "+
			`or boot from its disk if that is whole (resume it with "memory": false, or disk-only)`, err)
	}
	return err
}

// rerun gives a locked sandbox a new VM, and then stops the one that it had. For a rollback, snapshot has an ID.
func (l *Leader) rerun(ctx context.Context, old state.Sandbox, la launch, snapshot state.Snapshot, timeout time.Duration) (err error) {
	sb, run := old, state.RunSandbox{VM: old.VM(), Snapshot: snapshot.ID}
	if view := l.store.View(); snapshot.ID != "" {
		if run.Lineage, err = view.LineageOf(old.Origin).With(view.SnapshotLineage(snapshot)); err != nil {
			return err
		}
		sb.Lineage = run.Lineage
	}
	if old.Phase == state.Paused {
		unreserve, err := l.reserve(old)
		if err != nil {
			return err
		}
		defer unreserve()
	}
	queue, cancel := context.WithTimeout(ctx, queueTimeout)
	defer cancel()
	if err := l.start(queue, &sb, la); err != nil {
		return err
	}
	crashpoint.Reach("resume-started")
	if snapshot.ID != "" && old.HasVM() {
		defer l.reopenIfCurrent(old)
		if err := l.closeVM(old); err != nil {
			l.stop(sb)
			return err
		}
	}
	run.Run, run.At = sb.Run, now()
	if run.Deadline = run.At.Add(timeout); old.Awake() {
		run.Deadline = latest(run.Deadline, old.Deadline)
	}
	if err := l.commitStarted(run, sb); err != nil {
		return err
	}
	crashpoint.Reach("resume-recorded")
	if old.HasVM() {
		l.stop(old)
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
func (l *Leader) Rollback(ctx context.Context, team, id, snapshot string) (state.Sandbox, error) {
	return l.operate(ctx, team, id, func(sb state.Sandbox) error {
		view := l.store.View()
		s, err := view.Snapshot(team, snapshot)
		if err != nil {
			return err
		}
		// Otherwise the loss of the host could restore the very state that this undoes.
		if l.leaseFor(view, sb) > 0 {
			if err := l.waitDurable(ctx, s.Capture); err != nil {
				return err
			}
		}
		c, ok := l.store.View().Capture(s.Capture)
		if !ok {
			return state.ErrCaptureGone
		}
		return l.rerun(ctx, sb, launch{captures: []state.Capture{c}, near: sb.Host, orCordoned: sb.Awake()}, s, wakeTimeout(sb))
	})
}

// Route returns a sandbox for guest traffic, once no operation is moving it. With wake, it resumes
// one that dozes or has auto-resume. If refused is its epoch, it first asks the host what became
// of that VM. The result can be in any phase, and is zero for an unknown sandbox.
func (l *Leader) Route(ctx context.Context, id string, wake bool, refused uint64) (state.Sandbox, error) {
	pausing := l.traffic.route(id)
	sb, _ := l.store.View().SandboxByID(id)
	if sb.Phase != state.Paused && (sb.Phase != state.Running || !pausing && sb.Epoch != refused) {
		return sb, nil
	}
	// The result is the record as it was under the lock. By now the sandbox may be paused again, and
	// then its host refuses the request, which comes back here and wakes it.
	sb, err := l.operate(ctx, sb.Team, id, func(sb state.Sandbox) (err error) {
		if sb.Epoch == refused {
			if sb, err = l.settle(sb); err != nil {
				return err
			}
		}
		if sb.Displaced && !sb.Idle || sb.Phase == state.Paused && wake && (sb.Dozing || sb.AutoResume) {
			return l.resume(ctx, sb, wakeTimeout(sb), launch{})
		}
		return nil
	})
	l.traffic.route(id)
	if errors.Is(err, rpc.NotFound) {
		sb, _ = l.store.View().SandboxByID(id)
		return sb, nil
	}
	return sb, err
}

// expireSandboxes is the duty that acts on deadlines.
func (l *Leader) expireSandboxes(view state.View, at time.Time) time.Time {
	for sb := range view.SandboxesByDeadline() {
		switch {
		case sb.Deadline.After(at):
			return sb.Deadline
		case ofFormerCluster(view, sb.Epoch):
		case sb.AutoPause:
			l.tendCapture("expire", sb.ID, l.expire)
		default:
			l.tend("expire", sb.ID, l.expire)
		}
	}
	return time.Time{}
}

func (l *Leader) expire(sb state.Sandbox) error {
	switch {
	case !sb.Awake() || sb.Deadline.After(now()):
		return nil
	case sb.AutoPause:
		return l.pause(sb, hostrpc.CaptureRequest{DiskOnly: sb.AutoPauseDiskOnly}, false)
	}
	return l.end(sb, state.TimedOut, "it reached its deadline")
}
