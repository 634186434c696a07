package leader

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
	"github.com/warren-vm/warren/internal/trace"
)

// Refusals of a create that repeats an idempotency key.
var (
	ErrKeyMismatch = rpc.Errorf(rpc.Conflict, "the idempotency key was used with a different request")
	ErrKeySpent    = rpc.Errorf(rpc.Conflict, "the sandbox that this idempotency key created has ended")
)

// CreateRequest is the argument of Create.
type CreateRequest struct {
	Team string
	// Source is the ID or name of a template or a snapshot.
	Source   string
	Settings state.Settings
	// IdempotencyKey is optional. RequestHash tells a repeat from another request with the same key.
	IdempotencyKey string
	RequestHash    string
}

// source is a template's active build or a snapshot.
type source struct {
	state.Origin
	launch
	template state.Template
	snapshot state.Snapshot
}

func findSource(view state.View, team, ref string) (src source, err error) {
	var captures []string
	ref = state.PlainName(team, ref)
	if src.template, err = view.Template(team, ref); err == nil {
		t := src.template
		src.Origin = state.Origin{TemplateID: t.ID, TemplateName: t.Name, RootTemplateID: t.ID, BuildID: t.Active.ID, Lineage: t.Active.Traits.Lineage}
		captures, src.replaceable = t.Active.Captures, true
	} else if s, noSnapshot := view.Snapshot(team, ref); noSnapshot == nil {
		src.Origin = state.Origin{TemplateID: s.ID, TemplateName: s.Name, RootTemplateID: s.RootTemplateID, BuildID: s.BuildID, Lineage: view.SnapshotLineage(s)}
		src.snapshot, captures = s, []string{s.Capture}
	} else {
		return src, err
	}
	src.shared = src.snapshot.PolicyID == ""
	for _, id := range captures {
		c, _ := view.Capture(id)
		src.captures = append(src.captures, c)
	}
	return src, nil
}

// originAt returns the origin of a sandbox that is created from the source at an epoch.
func (src source) originAt(epoch uint64) state.Origin {
	if t := src.template; t.ID != "" {
		src.Lineage = append(state.Lineage{{Template: t.ID, Of: t.Of, Since: epoch}}, src.Lineage...)
	}
	return src.Origin
}

// unbuilt says why nothing can start from a template that has no active build.
func (l *Leader) unbuilt(t state.Template) error {
	if t.Building() && len(l.fleet.Ready()) == 0 {
		return rpc.Errorf(rpc.Busy, "template %q is still being built, and no host is ready to build it: see `warren host list`", t.Name)
	}
	if t.Building() {
		return rpc.Errorf(rpc.Busy, "template %q is still being built", t.Name)
	}
	if t.Attempt.ID == "" {
		return rpc.Errorf(rpc.NotFound, "template %q was not found: it has no build with the tag %q", t.Name, t.Tag())
	}
	return rpc.Errorf(rpc.Conflict, "the build of template %q failed: %s", t.Name, t.Attempt.Failure)
}

// Create returns a running sandbox: a warm one if its template has a pool, or else a new one.
func (l *Leader) Create(ctx context.Context, req CreateRequest) (state.Sandbox, error) {
	trace.Mark(l.ctx, "request")
	if req.IdempotencyKey != "" {
		unlock, err := l.queueFor(ctx, "create "+req.Team+" "+req.IdempotencyKey)
		if err != nil {
			return state.Sandbox{}, err
		}
		defer unlock()
		switch sb, ok := l.store.View().SandboxByIdempotencyKey(req.Team, req.IdempotencyKey); {
		case !ok:
		case sb.RequestHash != req.RequestHash:
			return state.Sandbox{}, ErrKeyMismatch
		case sb.Phase == state.Ended:
			return state.Sandbox{}, ErrKeySpent
		default:
			return sb, nil
		}
	}
	var err error
	if req.Settings.Mounts, err = findMounts(l.store.View(), req.Team, req.Settings.Mounts); err != nil {
		return state.Sandbox{}, err
	}
	queue, cancel := context.WithTimeout(ctx, queueTimeout)
	defer cancel()
	for {
		var src source
		var missing error
		waited := l.await(queue, func(view state.View) bool {
			src, missing = findSource(view, req.Team, req.Source)
			return missing != nil || len(src.captures) > 0 || !src.template.Building()
		})
		switch {
		case missing != nil && l.store.View().NamesImage(req.Team, req.Source):
			return l.createFromImage(queue, req)
		case missing != nil:
			return state.Sandbox{}, state.SourceNotFound(req.Source)
		case errors.Is(waited, errSteppedDown):
			return state.Sandbox{}, waited
		case len(src.captures) == 0:
			return state.Sandbox{}, l.unbuilt(src.template)
		}
		trace.Mark(l.ctx, "queue")
		sb, err := l.claim(src, req)
		if errors.Is(err, errNoneWarm) {
			sb, err = l.startNew(queue, src, req)
		}
		if errors.Is(err, errOtherClass) && src.template.ID != "" {
			if err = l.awaitClassCapture(queue, src.template, selectorOf(l.store.View(), sb)); err == nil {
				continue
			}
		}
		// If the source was deleted or rebuilt meanwhile, that is the cause, and the next round tells.
		if _, still := l.store.View().Capture(src.captures[0].ID); err == nil || still || !isRefusal(err) {
			return sb, err
		}
	}
}

func isRefusal(err error) bool {
	var refusal *rpc.Error
	return errors.As(err, &refusal)
}

func newSandbox(team string, origin state.Origin) state.Sandbox {
	return state.Sandbox{ID: ids.New(ids.Sandbox), Team: team, Origin: origin, AccessToken: ids.NewToken()}
}

// handOver makes a sandbox whose VM runs its owner's, from now on.
func handOver(sb *state.Sandbox, timeout time.Duration) {
	at := now()
	sb.Phase, sb.CreatedAt, sb.RunningSince, sb.CheckpointedAt, sb.Deadline = state.Running, at, at, at, at.Add(timeout)
	if sb.PrivateTraffic {
		sb.TrafficToken = ids.NewToken()
	}
}

func (l *Leader) startNew(queue context.Context, src source, req CreateRequest) (state.Sandbox, error) {
	trace.Name(l.ctx, "create")
	sb := newSandbox(req.Team, src.originAt(l.newEpoch()))
	sb.Settings, sb.IdempotencyKey, sb.RequestHash, sb.Snapshot = req.Settings, req.IdempotencyKey, req.RequestHash, src.snapshot.ID
	sb.Env, sb.Machine = mergeEnv(src.snapshot.Env, sb.Env), src.captures[0].Machine
	release, err := l.prepare(sb)
	if err != nil {
		return sb, err
	}
	defer release()
	if err := l.start(queue, &sb, src.launch); err != nil {
		return sb, err
	}
	crashpoint.Reach("create-started")
	handOver(&sb, sb.Timeout)
	return sb, l.commitStarted(state.AddSandboxes{Sandboxes: []state.Sandbox{sb}}, sb)
}

func mergeEnv(under, over map[string]string) map[string]string {
	if len(under) == 0 {
		return over
	}
	env := maps.Clone(under)
	maps.Copy(env, over)
	return env
}

// prepare takes the lock of a sandbox that is about to start or be claimed, and room for it.
func (l *Leader) prepare(sb state.Sandbox) (release func(), err error) {
	unreserve, err := l.reserve(sb)
	if err != nil {
		return nil, err
	}
	unlock, err := l.lock(l.ctx, sb.ID)
	if err != nil {
		unreserve()
		return nil, err
	}
	return func() { unlock(); unreserve() }, nil
}

// reserveInPool holds room in the sandbox's pool, so that a burst does not start VMs that Raft will refuse.
func (l *Leader) reserveInPool(sb state.Sandbox) (release func(), err error) {
	pool, _ := l.store.View().PoolOf(sb.Team, sb.TemplateID)
	if pool.MaxSandboxes == 0 {
		return func() {}, nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	view, wanted := l.store.View(), 1
	for id := range l.reserved[pool.ID] {
		if other, _ := view.SandboxByID(id); other.Phase != state.Running && other.Phase != state.Ended {
			wanted++
		}
	}
	if err := view.CheckRoom(sb.Team, sb.TemplateID, wanted); err != nil {
		return nil, err
	}
	if l.reserved[pool.ID] == nil {
		l.reserved[pool.ID] = map[string]bool{}
	}
	l.reserved[pool.ID][sb.ID] = true
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if delete(l.reserved[pool.ID], sb.ID); len(l.reserved[pool.ID]) == 0 {
			delete(l.reserved, pool.ID)
		}
	}, nil
}

var errNoneWarm = errors.New("no warm sandbox is free")

// claim hands over a warm sandbox of the source's pool.
func (l *Leader) claim(src source, req CreateRequest) (state.Sandbox, error) {
	view := l.store.View()
	pool, ok := view.PoolOf(req.Team, src.TemplateID)
	// Mounts are made at a start, where a path that cannot be mounted on costs no warm sandbox.
	if !ok || len(req.Settings.Mounts) > 0 {
		return state.Sandbox{}, errNoneWarm
	}
	for warm := range view.SandboxesOf(pool, state.Warm) {
		if h := l.fleet.Status(warm.Host); warm.BuildID != src.BuildID || !h.Ready() || !keepsWarm(h, pool) {
			continue
		}
		// The sandbox's own lock will not do here: it is also held for moments by others than claimants.
		unlock, ok := l.tryLock("claim " + warm.ID)
		if !ok {
			continue
		}
		warm.TemplateName = src.TemplateName
		sb, err := l.claimOne(warm, req)
		unlock()
		if !errors.Is(err, state.ErrStale) {
			return sb, err
		}
	}
	return state.Sandbox{}, errNoneWarm
}

// claimOne returns state.ErrStale if the sandbox is not to be had, and errNoneWarm if the next would
// fare no better.
func (l *Leader) claimOne(sb state.Sandbox, req CreateRequest) (state.Sandbox, error) {
	isWarm := func() bool {
		current, _ := l.store.View().SandboxByID(sb.ID)
		return current.Phase == state.Warm
	}
	if !isWarm() {
		return sb, state.ErrStale
	}
	release, err := l.prepare(sb)
	if err != nil {
		return sb, err
	}
	defer release()
	if !isWarm() {
		return sb, state.ErrStale
	}
	trace.Name(l.ctx, "create_warm")
	trace.Mark(l.ctx, "place")
	warm := sb
	sb.Settings, sb.IdempotencyKey, sb.RequestHash = req.Settings, req.IdempotencyKey, req.RequestHash

	// An earlier leader may have given the VM another caller's settings, and died before its commit.
	update := len(sb.Env) > 0 || !sb.Egress.IsZero() || sb.Epoch>>epochBits != l.term || l.isUnsynced(sb.ID)
	if update {
		_, err = call(l, sb.Host, hostrpc.Update, hostrpc.UpdateRequest{VM: sb.VM(), Settings: l.settingsOf(sb)})
	} else if status, inspectErr := l.inspect(sb); inspectErr != nil {
		return sb, inspectErr
	} else if status.End != nil {
		err = rpc.NotFound
	}
	trace.Mark(l.ctx, "host_call")
	if err == nil {
		handOver(&sb, sb.Timeout)
		if err = l.commit(state.ClaimSandbox{Sandbox: sb}); err != nil && update {
			l.setUnsynced(sb.ID, true) // it has settings that the next claimant must not get
		}
		return sb, err
	}
	// The VM is dead, or the call may yet reach it.
	if err := l.end(warm, state.PlatformFault, ""); err != nil {
		return sb, err
	}
	if errors.Is(err, rpc.NotFound) {
		return sb, state.ErrStale
	}
	l.logger.Warn("cannot give a warm sandbox its settings", "host", sb.Host, "error", err)
	return sb, errNoneWarm
}
