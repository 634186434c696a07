package sandboxes

import (
	"context"
	"errors"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Diff lists the files below path in which a sandbox differs from a snapshot or, if that is empty, from its
// template. It records nothing, and does not hold the sandbox's lock while the host compares.
func (o *Owner) Diff(ctx context.Context, team, id, snapshot, path string) (result hostrpc.DiffResult, _ error) {
	ctx, cancel := context.WithTimeout(ctx, term.CallTimeout)
	defer cancel()
	defer context.AfterFunc(o.term.Ctx, cancel)()
	for try := 1; ; try++ {
		// This waits for a pause or a resume that is under way.
		sb, err := o.operate(ctx, team, id, func(state.Sandbox) error { return nil })
		var base state.Snapshot
		if err == nil && snapshot != "" {
			base, err = o.term.View().Snapshot(team, snapshot)
		}
		if err != nil {
			return result, err
		}
		if result, err = o.diff(ctx, sb, base, path); err == nil {
			return result, nil
		}
		now, _ := o.operate(ctx, team, id, func(state.Sandbox) error { return nil })
		if moved := now.Phase != sb.Phase || now.Epoch != sb.Epoch; !moved || try == fleet.MaxTries || ctx.Err() != nil {
			return result, err
		}
	}
}

func (o *Owner) diff(ctx context.Context, sb state.Sandbox, base state.Snapshot, path string) (none hostrpc.DiffResult, _ error) {
	req, captures := hostrpc.DiffRequest{Base: base.Capture, Path: path}, []string{base.Capture}
	if sb.HasVM() {
		req.VM = sb.VM()
	} else {
		req.Capture, captures = sb.Capture, append(captures, sb.Capture)
	}
	host, err := o.diffHost(ctx, sb, base, captures)
	if err != nil {
		return none, err
	}
	for _, id := range []string{sb.Capture, base.Capture} {
		defer o.logins.GrantLogins(host, sb.Team, o.term.View().Images().LinksOf(id))()
	}
	result, err := fleet.Call(ctx, o.term.Fleet, host, hostrpc.Diff, req)
	if err != nil && !errors.Is(err, rpc.Invalid) {
		err = term.HostError("compare the files", host, err)
	}
	return result, err
}

// diffHost returns a host that can restore the captures, and on which the rules of pools let the state of the
// sandbox and of the snapshot be. For a running sandbox that can only be its own.
func (o *Owner) diffHost(ctx context.Context, sb state.Sandbox, base state.Snapshot, captures []string) (string, error) {
	view := o.term.View()
	need := fleet.Need{Near: sb.Host, OrCordoned: true, MemoryMiB: sb.Machine.MemoryMiB}
	var lineage state.Lineage
	if !sb.HasVM() {
		lineage = append(lineage, view.LineageOf(sb.Origin)...)
	}
	if base.ID != "" && base.SandboxID != sb.ID {
		lineage = append(lineage, view.SnapshotLineage(base)...)
	}
	selector := launch.SelectorFor(view, sb.Team, lineage)
	var restores []fleet.Need
	for _, id := range captures {
		c, ok := view.Capture(id)
		if !ok {
			continue
		}
		awaited := !c.Durable() && c.Holder != sb.Host
		if awaited {
			if err := o.awaitUpload(ctx, c); err != nil {
				return "", err
			}
		}
		restores = append(restores, launch.Spec{Captures: []state.Capture{c}}.Need(o.loads, awaited))
	}
	need.CaptureFor = func(h fleet.Status) (string, bool) {
		for _, restore := range restores {
			if _, ok := restore.CaptureFor(h); !ok {
				return "", false
			}
		}
		return "", h.Labels.Match(selector)
	}
	if sb.HasVM() {
		if h := o.term.Fleet.Status(sb.Host); h.Ready() {
			if _, ok := need.CaptureFor(h); !ok {
				return "", rpc.Errorf(rpc.Conflict, "the sandbox's host %s cannot restore the snapshot: it is of another class, or the snapshot's pool excludes it", sb.Host)
			}
		}
		return sb.Host, nil
	}
	hosts, err := o.term.Fleet.Candidates(ctx, need)
	if errors.Is(err, fleet.ErrNoMatch) {
		return "", rpc.Errorf(rpc.Conflict, "no ready host can restore the memory of the sandbox and of what it is compared with, which can hold their last writes")
	} else if err != nil {
		return "", err
	}
	return hosts[0].ID, nil
}
