package sandboxes

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/sizes"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/leader/vms"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
	"github.com/warren-vm/warren/internal/trace"
)

// A start has five steps, which this file has in order:
//
//  1. resolve finds what the name refers to.
//  2. admit reserves room in the team's quota and the pool, and locks the sandbox.
//  3. place chooses a host, and another if that one refuses.
//  4. startOn has the host start the VM.
//  5. commit records it.
//
// A resume, a rollback, a fork and a move know their capture, and join at the second or third step.
// The claim of a warm sandbox, at the end of the file, has a VM already and skips the third and fourth.

const (
	// maxRefusals bounds the hosts that one start tries in a row.
	maxRefusals = 8
	// uploadTimeout is how long a start on another host waits for the capture to reach the store.
	uploadTimeout = 20 * time.Second
)

// Refusals of a create that repeats an idempotency key.
var (
	ErrKeyMismatch = rpc.Errorf(rpc.Conflict, "the idempotency key was used with a different request")
	ErrKeySpent    = rpc.Errorf(rpc.Conflict, "the sandbox that this idempotency key created has ended")
)

var (
	errNamesImage = errors.New("the source is an image")
	errNoneWarm   = errors.New("no warm sandbox is free")
)

// CreateRequest is the argument of Create.
type CreateRequest struct {
	Team string
	// Source is the ID or name of a template or a snapshot, or the reference of an image.
	Source   string
	Settings state.Settings
	// IdempotencyKey is optional. RequestHash tells a repeat from another request with the same key.
	IdempotencyKey string
	RequestHash    string
	// UniqueMetadata is optional. It is a key of the metadata, whose value no other live sandbox of the team may have.
	UniqueMetadata string
}

// Create returns a running sandbox: a warm one if its template has a pool and the size is the
// template's own, or else a new one.
func (o *Owner) Create(ctx context.Context, req CreateRequest) (sb state.Sandbox, err error) {
	trace.Mark(o.term.Ctx, "request")
	if req.IdempotencyKey != "" {
		unlock, err := o.keys.Queue(ctx, o.term, req.Team+" "+req.IdempotencyKey)
		if err != nil {
			return state.Sandbox{}, err
		}
		defer unlock()
		switch earlier, ok := o.term.View().SandboxByIdempotencyKey(req.Team, req.IdempotencyKey); {
		case !ok:
		case earlier.RequestHash != req.RequestHash:
			return state.Sandbox{}, ErrKeyMismatch
		case earlier.Phase == state.Ended:
			return state.Sandbox{}, ErrKeySpent
		default:
			return earlier, o.repeatEntrypoint(earlier)
		}
	}
	release, err := o.holdUnique(ctx, req)
	if err != nil {
		return state.Sandbox{}, err
	}
	defer release()
	if req.Settings.Mounts, err = resolveMounts(o.term.View(), req.Team, req.Settings.Mounts); err != nil {
		return state.Sandbox{}, err
	}
	queue, cancel := context.WithTimeout(ctx, term.QueueTimeout)
	defer cancel()
	for askedForEntrypoint := req.Settings.Entrypoint; ; {
		src, err := o.resolve(queue, req)
		if errors.Is(err, errNamesImage) {
			return o.createFromImage(queue, req)
		} else if err != nil {
			return state.Sandbox{}, err
		}
		req.Settings.Entrypoint = askedForEntrypoint || src.Template.Active.Traits.Entrypoint
		trace.Mark(o.term.Ctx, "queue")
		if sizes.Differs(src.Captures[0].Machine, req.Settings.Size) {
			if sb, err = o.createResized(queue, src, req); errors.Is(err, state.ErrSourceGone) {
				continue
			}
			return sb, err
		}
		if sb, err = o.claim(src, req); errors.Is(err, errNoneWarm) {
			sb, err = o.createFrom(queue, src, req)
		}
		if errors.Is(err, launch.ErrOtherClass) && src.Template.ID != "" {
			if err = o.templates.AwaitOtherClass(queue, src.Template, launch.SelectorOf(o.term.View(), sb)); err == nil {
				continue
			}
		}
		if !src.Outdated(o.term.View(), err) {
			return sb, err
		}
	}
}

// resolve returns a source that has captures. It waits for a template's first build.
func (o *Owner) resolve(queue context.Context, req CreateRequest) (src launch.Source, missing error) {
	waited := o.term.Await(queue, func(view state.View) bool {
		src, missing = launch.FindSource(view, req.Team, req.Source)
		return missing != nil || len(src.Captures) > 0 || !src.Template.Building()
	})
	switch {
	case errors.As(missing, new(state.BuildNotReadyError)):
		return src, missing
	case missing != nil && o.term.View().Templates().NamesImage(req.Team, req.Source):
		return src, errNamesImage
	case missing != nil:
		return src, state.SourceNotFound(req.Source)
	case errors.Is(waited, term.ErrSteppedDown):
		return src, waited
	case len(src.Captures) == 0:
		return src, launch.Unbuilt(o.term.Fleet, src.Template)
	}
	return src, nil
}

// resolveMounts fills in the volumes that the mounts name.
func resolveMounts(view state.View, team string, mounts []state.Mount) ([]state.Mount, error) {
	mounts = slices.Clone(mounts)
	for i, m := range mounts {
		v, err := view.Volumes().Find(team, m.Name)
		if err != nil {
			// Not NotFound, which clients take to be about the template.
			return nil, rpc.Errorf(rpc.Invalid, "cannot mount %.100q: %v", m.Path, err)
		}
		mounts[i].Volume, mounts[i].Name = v.ID, v.Name
	}
	return mounts, nil
}

func (o *Owner) createFromImage(queue context.Context, req CreateRequest) (sb state.Sandbox, err error) {
	err = o.images.Use(queue, req.Team, req.Source, req.Settings.Size, func(src launch.Source) (err error) {
		sb, err = o.createFrom(queue, src, req)
		return err
	})
	return sb, err
}

func (o *Owner) createResized(queue context.Context, own launch.Source, req CreateRequest) (sb state.Sandbox, err error) {
	err = o.sizes.Resize(queue, req.Team, own, req.Settings.Size, func(src launch.Source) (err error) {
		sb, err = o.createFrom(queue, src, req)
		return err
	})
	return sb, err
}

// createFrom takes a new sandbox through the steps after resolve.
func (o *Owner) createFrom(queue context.Context, src launch.Source, req CreateRequest) (state.Sandbox, error) {
	trace.Name(o.term.Ctx, "create")
	sb := newSandbox(req.Team, src.OriginAt(o.term.NewEpoch()))
	sb.Settings, sb.IdempotencyKey, sb.RequestHash, sb.Snapshot = req.Settings, req.IdempotencyKey, req.RequestHash, src.Snapshot.ID
	sb.Env, sb.Machine = launch.MergeEnv(src.Snapshot.Env, sb.Env), src.Captures[0].Machine
	release, err := o.admit(sb)
	if err != nil {
		return sb, err
	}
	defer release()
	if err := o.place(queue, &sb, src.Spec); err != nil {
		return sb, err
	}
	crashpoint.Reach("create-started")
	handOver(&sb, sb.Timeout)
	return sb, o.commit(state.AddSandboxes{Sandboxes: []state.Sandbox{sb}}, sb)
}

// StartWarm adds a sandbox to the pool of the team's template. It takes up no room until it is claimed.
func (o *Owner) StartWarm(team string, src launch.Source) error {
	sb := newSandbox(team, src.OriginAt(o.term.NewEpoch()))
	return o.vms.Locked(sb.ID, func(state.Sandbox) error {
		if err := o.place(o.term.Ctx, &sb, src.Spec); err != nil {
			return err
		}
		sb.Phase, sb.CreatedAt = state.Warm, term.Now()
		return o.commit(state.AddSandboxes{Sandboxes: []state.Sandbox{sb}}, sb)
	})
}

func newSandbox(team string, origin state.Origin) state.Sandbox {
	return state.Sandbox{ID: ids.New(ids.Sandbox), Team: team, Origin: origin, AccessToken: ids.NewToken()}
}

// admit reserves room for a sandbox that is about to start or be claimed, and takes its lock.
func (o *Owner) admit(sb state.Sandbox) (release func(), err error) {
	unreserve, err := o.reserve(sb, state.Running)
	if err != nil {
		return nil, err
	}
	unlock, err := o.vms.Lock(sb.ID)
	if err != nil {
		unreserve()
		return nil, err
	}
	return func() { unlock(); unreserve() }, nil
}

// place tries hosts until one starts a VM for the sandbox, whose lock the caller holds. It sets the
// sandbox's run and capture, and records nothing. If a try leaves a VM behind, reconciliation stops it.
func (o *Owner) place(queue context.Context, sb *state.Sandbox, la launch.Spec) error {
	var (
		first, began = la.Captures[0], time.Now()
		// anyHost says that hosts other than the capture's holder may start it, once it is uploaded.
		anyHost = !first.Durable() && o.term.Fleet.Status(first.Holder).Ready()
		refused []string
		failure error
		last    string
	)
	// refused has the hosts to avoid, and failure the error to return if no other is left. If those
	// hosts were only unavailable, they are tried again after the next report.
	for broken, unloaded := 0, 0; ; {
		need := la.Need(o.loads, anyHost)
		if need.Avoid = refused; la.Only == "" {
			need.Selector = launch.SelectorOf(o.term.View(), *sb)
		} else {
			need.Selector = launch.ProxySelectorOf(o.term.View(), *sb)
		}
		spot, err := o.term.Fleet.Place(queue, need)
		switch {
		case err == nil:
		case failure == nil && errors.Is(err, fleet.ErrNoMatch):
			return o.explainNoMatch(first)
		case failure == nil:
			return err
		case errors.Is(failure, rpc.Unavailable) && len(refused) > 0 && o.term.Fleet.AwaitReport(queue, last, began):
			refused = nil
			continue
		default:
			return failure
		}
		if spot.Crowded && la.Shared && first.SizeOf == "" {
			// Hosts of other classes may have room for the starts that follow.
			if t, err := o.term.View().Templates().Find(sb.Team, sb.TemplateID); err == nil {
				o.templates.CaptureForOtherClass(t, need.Selector)
			}
		}
		if last = spot.Host.ID; anyHost && last != first.Holder {
			if err := o.awaitUpload(queue, first); err != nil {
				spot.Done(false)
				anyHost, failure = false, err
				continue
			}
		}
		if err = o.startOn(queue, spot, sb, la); err == nil {
			return nil
		}
		switch failure = term.HostError("start the sandbox", last, err); {
		case errors.Is(err, rpc.Unmountable), errors.Is(err, rpc.Unrunnable):
			return rpc.Errorf(rpc.Invalid, "%v", err)
		case fleet.Broken(err) && broken+1 < fleet.MaxTries && o.term.Ctx.Err() == nil:
			broken, refused, failure = broken+1, nil, nil
		case errors.Is(err, rpc.Unloadable) && la.Replaceable:
			o.term.Logger.Warn("a host cannot load a capture", "host", last, "capture", spot.Capture, "error", err)
			o.loads.Add(spot.Capture, last, failure)
			if unloaded++; unloaded == maxRefusals {
				return launch.ErrOtherClass
			}
			failure = nil
		case mayWorkElsewhere(err) && len(refused)+1 < maxRefusals && queue.Err() == nil:
			refused = append(refused, last)
		default:
			return failure
		}
	}
}

// mayWorkElsewhere reports whether a start's error can be the host's own.
func mayWorkElsewhere(err error) bool {
	return errors.Is(err, rpc.Busy) || errors.Is(err, rpc.Unavailable) || errors.Is(err, rpc.Unloadable) || errors.Is(err, rpc.Damaged)
}

// awaitUpload waits until hosts other than its holder can read the capture.
func (o *Owner) awaitUpload(queue context.Context, c state.Capture) error {
	ctx, cancel := context.WithTimeout(queue, uploadTimeout)
	defer cancel()
	if err := o.vms.WaitDurable(ctx, c.ID); err != nil {
		return rpc.Errorf(rpc.Busy, "another host would have to start the sandbox, but %v", err)
	}
	return nil
}

func (o *Owner) explainNoMatch(c state.Capture) error {
	if !c.Durable() && !o.term.Fleet.Status(c.Holder).Ready() {
		return rpc.Errorf(rpc.Unavailable, "the only copy of the capture is on host %s, which is not ready", c.Holder)
	}
	return fmt.Errorf("the capture was made on %s, and %w; a paused sandbox can still boot from its disk "+
		`(resume it with "memory": false, or disk-only)`, c.Class, launch.ErrOtherClass)
}

// startOn waits for its turn on the host, and has the host start the VM.
func (o *Owner) startOn(queue context.Context, spot *fleet.Spot, sb *state.Sandbox, la launch.Spec) (err error) {
	defer func() { spot.Done(err == nil) }()
	trace.Mark(o.term.Ctx, "place")
	if err := spot.Wait(queue); err != nil {
		return err
	}
	trace.Mark(o.term.Ctx, "queue")
	next := *sb
	next.Capture, next.Run = spot.Capture, state.Run{
		Host: spot.Host.ID, Epoch: o.term.NewEpoch(), Class: spot.Host.Class, Machine: la.Captures[0].Machine, Lease: o.vms.LeaseFor(o.term.View(), *sb),
	}
	for _, c := range la.Captures {
		if c.ID == spot.Capture && !la.Boot && !c.DiskOnly {
			next.Class = c.Class
		}
	}
	defer o.logins.GrantLogins(next.Host, next.Team, o.term.View().Images().LinksOf(next.Capture))()
	req := hostrpc.StartRequest{VM: next.VM(), Settings: vms.SettingsOf(o.term.View(), next), Capture: next.Capture, Boot: la.Boot, Shared: la.Shared, Resume: sb.Phase == state.Paused && !la.Unhurried}
	if !spot.Host.EgressProxy && req.Egress.NeedsProxy() {
		return launch.ErrNoProxy // the pool's rules have changed since the host was chosen
	}
	if _, err := term.CallOnce(o.term, next.Host, hostrpc.Start, req); err != nil {
		return err
	}
	trace.Mark(o.term.Ctx, "host_call")
	o.vms.NoteGrant(next)
	*sb = next
	return nil
}

// handOver makes the record of a started or claimed sandbox a running one, whose time counts from now.
func handOver(sb *state.Sandbox, timeout time.Duration) {
	at := term.Now()
	sb.Phase, sb.CreatedAt, sb.RunningSince, sb.CheckpointedAt, sb.Deadline = state.Running, at, at, at, at.Add(timeout)
	if sb.PrivateTraffic {
		sb.TrafficToken = ids.NewToken()
	}
}

// commit records VMs that have just started, and stops them if Raft refuses.
func (o *Owner) commit(c state.Command, started ...state.Sandbox) error {
	err := o.term.Commit(c)
	o.unique.note(started...)
	if err == nil {
		o.vms.CatchUpRules(started)
	} else if !fleet.Broken(err) {
		o.vms.Stop(started...)
	}
	return err
}

// claim hands over a warm sandbox of the source's pool.
func (o *Owner) claim(src launch.Source, req CreateRequest) (state.Sandbox, error) {
	view := o.term.View()
	pool, ok := view.Pools().OfTemplate(req.Team, src.TemplateID)
	// Hosts mount volumes only when a VM starts, so that a bad path costs no warm sandbox.
	if !ok || len(req.Settings.Mounts) > 0 {
		return state.Sandbox{}, errNoneWarm
	}
	for warm := range view.SandboxesOf(pool, state.Warm) {
		if h := o.term.Fleet.Status(warm.Host); warm.BuildID != src.BuildID || !h.Ready() || !launch.KeepsWarm(h, pool) || !launch.Enforces(view, h, warm, req.Settings.Egress) {
			continue
		}
		// Trying the sandbox's own lock would skip one that reconciliation has locked for a moment.
		unlock, ok := o.claims.TryLock(warm.ID)
		if !ok {
			continue
		}
		warm.TemplateName = src.TemplateName
		sb, err := o.claimOne(warm, req)
		unlock()
		if !errors.Is(err, state.ErrStale) {
			return sb, err
		}
	}
	return state.Sandbox{}, errNoneWarm
}

// claimOne returns state.ErrStale if the sandbox was taken or has died, and errNoneWarm if its host
// fails the call, as it may for the next.
func (o *Owner) claimOne(sb state.Sandbox, req CreateRequest) (state.Sandbox, error) {
	isWarm := func() bool {
		current, _ := o.term.View().SandboxByID(sb.ID)
		return current.Phase == state.Warm
	}
	if !isWarm() {
		return sb, state.ErrStale
	}
	release, err := o.admit(sb)
	if err != nil {
		return sb, err
	}
	defer release()
	if !isWarm() {
		return sb, state.ErrStale
	}
	trace.Name(o.term.Ctx, "create_warm")
	trace.Mark(o.term.Ctx, "place")
	warm := sb
	sb.Settings, sb.IdempotencyKey, sb.RequestHash = req.Settings, req.IdempotencyKey, req.RequestHash

	// Either call also shows that the VM is alive.
	update := o.vms.NeedsUpdate(warm, withoutEntrypoint(sb))
	if update {
		err = o.vms.Update(withoutEntrypoint(sb))
	} else if status, inspectErr := o.vms.Inspect(sb); inspectErr != nil {
		return sb, inspectErr
	} else if status.End != nil {
		err = rpc.NotFound
	}
	trace.Mark(o.term.Ctx, "host_call")
	if err == nil {
		handOver(&sb, sb.Timeout)
		err = o.term.Commit(state.ClaimSandbox{Sandbox: sb})
		if o.unique.note(sb); err != nil && update {
			o.vms.SetUnsynced(sb.ID, true) // it has settings that the next claimant must not get
		} else if err == nil {
			err = o.runEntrypoint(sb)
		}
		return sb, err
	}
	// The VM is dead, or the call may yet reach it.
	if err := o.vms.End(warm, state.PlatformFault, ""); err != nil {
		return sb, err
	}
	if errors.Is(err, rpc.NotFound) {
		return sb, state.ErrStale
	}
	o.term.Logger.Warn("cannot give a warm sandbox its settings", "host", sb.Host, "error", err)
	return sb, errNoneWarm
}
