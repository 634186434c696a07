package sandboxes

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
	"github.com/warren-vm/warren/internal/trace"
)

// Snapshot captures a sandbox and leaves it as it was. It returns once the capture is in the store.
// A name that an earlier snapshot has moves to the new one.
func (o *Owner) Snapshot(ctx context.Context, team, id, name string, diskOnly bool) (state.Snapshot, error) {
	view := o.term.View()
	source, _ := view.Sandbox(team, id) // a missing one is reported below
	if err := cmp.Or(view.CheckSnapshotName(team, name), view.Teams().CheckQuota(team, state.Usage{}, state.Usage{Snapshots: 1, DiskMiB: source.Machine.DiskMiB})); err != nil {
		return state.Snapshot{}, err
	}
	trace.Name(o.term.Ctx, "snapshot")
	var capture string
	s := state.Snapshot{ID: ids.New(ids.Snapshot), Name: name, Pending: true}
	_, err := o.operate(ctx, team, id, func(sb state.Sandbox) (err error) {
		c, _ := o.term.View().Capture(sb.Capture)
		record := state.RecordCapture{Snapshot: s}
		if sb.Phase == state.Running || diskOnly && !c.DiskOnly {
			if sb, err = o.wake(ctx, sb); err != nil {
				return err
			}
			if c, err = o.vms.Capture(sb, hostrpc.CaptureRequest{DiskOnly: diskOnly, Hurry: true}); err != nil {
				return err
			}
			crashpoint.Reach("snapshot-captured")
			record.Capture = c
		}
		record.VM, record.Snapshot.CreatedAt, record.Snapshot.Lineage = sb.VM(), term.Now(), view.LineageOf(sb.Origin)
		record.Snapshot.Metadata = sb.Metadata
		if err = o.term.Commit(record); err == nil {
			capture = c.ID
		}
		return err
	})
	if capture == "" {
		return state.Snapshot{}, err
	}
	crashpoint.Reach("snapshot-recorded")
	if err = o.vms.WaitDurable(o.term.Ctx, capture); err == nil {
		crashpoint.Reach("snapshot-durable")
		err = o.term.Commit(state.PublishSnapshot{ID: s.ID})
	}
	if err != nil {
		// If this fails too, the term is over, and the next leader deletes it.
		if cleanup := o.term.Log.Apply(state.DeleteSnapshots{IDs: []string{s.ID}}); cleanup != nil && !errors.Is(cleanup, rpc.NotFound) {
			o.term.Logger.Warn("cannot delete an unfinished snapshot", "snapshot", s.ID, "error", cleanup)
		}
		return state.Snapshot{}, err
	}
	return o.term.View().Snapshot(team, s.ID)
}

// DeleteSnapshot deletes a snapshot. What descends from it is unharmed.
func (o *Owner) DeleteSnapshot(team, ref string) error {
	s, err := o.term.View().Snapshot(team, ref)
	if err != nil {
		return err
	}
	return o.term.Log.Apply(state.DeleteSnapshots{IDs: []string{s.ID}})
}

// DeleteUnfinishedSnapshots begins a term. No caller was told of the snapshots that an earlier leader
// left pending, and nothing will publish them.
func (o *Owner) DeleteUnfinishedSnapshots() error {
	var unfinished []string
	for s := range o.term.View().PendingSnapshots() {
		unfinished = append(unfinished, s.ID)
	}
	if len(unfinished) > 0 {
		if err := o.term.Log.Apply(state.DeleteSnapshots{IDs: unfinished}); err != nil {
			return fmt.Errorf("delete unfinished snapshots: %w", err)
		}
	}
	return nil
}
