package storage

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/leader/vms"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

// Reconcile starts a job for each capture of a report that differs from its record. If the store is full
// and holds garbage, it also starts a collection.
func (o *Owner) Reconcile(view state.View, host string, r hostrpc.Report) {
	if r.Store.Full && o.has(fleet.Status{Report: r}) && o.keeping.Swap(false) {
		o.term.NoteGarbage()
	}
	held := make(map[string]bool, len(r.Captures))
	var durable []string
	for _, c := range r.Captures {
		held[c.ID] = true
		if _, recorded := view.Capture(c.ID); recorded && c.Durable {
			durable = append(durable, c.ID)
		}
	}
	if len(durable) > 0 {
		o.term.Jobs.Start("release durable captures on "+host, func() error { return o.releaseDurable(host, durable) })
	}
	for _, id := range unrecorded(view, r) {
		o.forgetLater(host, id)
	}
	if r.Fault != "" {
		return
	}
	for _, c := range o.missingTwice(host, view.CapturesHeldBy(host), held) {
		o.term.Jobs.Start("look for "+c.ID, func() error { return o.probeCapture(c) })
	}
}

// missingTwice returns the host's captures that neither this report nor its last has listed. One report
// alone may just be older than a capture, as it is for thousands when the leader is busy.
func (o *Owner) missingTwice(host string, recorded iter.Seq[state.Capture], listed map[string]bool) (twice []state.Capture) {
	last, _ := o.missing.LoadAndDelete(host)
	before, _ := last.(map[string]bool)
	missing := map[string]bool{}
	for c := range recorded {
		if listed[c.ID] {
			continue
		}
		if missing[c.ID] = true; before[c.ID] {
			twice = append(twice, c)
		}
	}
	if len(missing) > 0 {
		o.missing.Store(host, missing)
	}
	return twice
}

// unrecorded lists the captures that the host keeps something for, and Raft has no record of.
func unrecorded(view state.View, r hostrpc.Report) []string {
	all := slices.Clone(r.Waiting)
	for _, c := range r.Captures {
		all = append(all, c.ID)
	}
	return slices.DeleteFunc(all, func(id string) bool {
		_, recorded := view.Capture(id)
		return recorded
	})
}

func (o *Owner) releaseDurable(host string, captures []string) error {
	view := o.term.View()
	if slices.ContainsFunc(captures, func(id string) bool { c, _ := view.Capture(id); return !c.Durable() }) {
		crashpoint.Reach("durable-reported")
		if err := o.term.Log.Apply(state.MarkDurable{Captures: captures}); err != nil {
			return err
		}
		crashpoint.Reach("durable-recorded")
	}
	_, err := term.Call(o.term, host, hostrpc.Forget, hostrpc.CaptureList{Captures: captures, Durable: true})
	return err
}

// forgetLater makes the host let go of a capture, once it is sure that nothing will record it.
func (o *Owner) forgetLater(host, id string) *term.Job {
	wanted := func() bool {
		view := o.term.View()
		_, recorded := view.Capture(id)
		// To a restored cluster, all that was captured after the backup is unrecorded.
		return recorded || view.Unconfirmed() || hasStranded(view, host)
	}
	forget := func() error {
		if wanted() {
			return nil
		}
		if err := o.term.Log.Barrier(); err != nil {
			return err
		}
		if wanted() {
			return nil
		}
		defer o.term.NoteGarbage()
		_, err := term.Call(o.term, host, hostrpc.Forget, hostrpc.CaptureList{Captures: []string{id}})
		return err
	}
	return o.term.Jobs.Start("forget "+id+" on "+host, func() error {
		if sandbox, ok := ids.CapturedSandbox(id); ok {
			return o.vms.Locked(sandbox, func(sb state.Sandbox) error {
				// It may be the capture of a pause that an earlier leader did not live to record.
				if _, recorded := o.term.View().Capture(id); !recorded && sb.Host == host {
					if _, err := o.vms.Settle(sb); err != nil {
						return err
					}
				}
				return forget()
			})
		}
		if o.work.Expects(id) {
			return nil
		}
		return forget()
	})
}

func hasStranded(view state.View, host string) bool {
	for range view.Hosts().StrandedOn(host) {
		return true
	}
	return false
}

// probeCapture finds out what became of a capture that its holder did not report.
func (o *Owner) probeCapture(c state.Capture) error {
	ctx, cancel := context.WithTimeout(o.term.Ctx, term.ProbeTimeout)
	defer cancel()
	switch _, err := fleet.Call(ctx, o.term.Fleet, c.Holder, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: c.ID}); {
	case err == nil:
		return o.term.Log.Apply(state.MarkDurable{Captures: []string{c.ID}})
	case errors.Is(err, rpc.NotFound), errors.Is(err, rpc.Damaged):
		reason := fmt.Sprintf("its only copy was lost on host %s before it reached the store: %v", c.Holder, err)
		return o.term.Log.Apply(state.LoseCapture{Capture: c.ID, Reason: reason, At: term.Now(), Keep: vms.Keep(false)})
	default:
		return nil // it is still uploading, or the next report will tell
	}
}
