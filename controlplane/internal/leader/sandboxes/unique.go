package sandboxes

import (
	"context"
	"fmt"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// ErrNotUnique refuses a create whose unique metadata another sandbox has.
var ErrNotUnique = rpc.Errorf(rpc.Conflict, "the metadata is not unique")

// holdUnique refuses a create if a live sandbox of the team has its value for the key req.UniqueMetadata. It keeps other
// creates with that value waiting until release. Raft need not check again: only the leader commits, and a new one has
// applied all that the last one did.
func (o *Owner) holdUnique(ctx context.Context, req CreateRequest) (release func(), err error) {
	key := req.UniqueMetadata
	if key == "" {
		return func() {}, nil
	}
	value, ok := req.Settings.Metadata[key]
	if !ok {
		return nil, rpc.Errorf(rpc.Invalid, "unique_metadata is %.100q, which is not a key of the metadata", key)
	}
	// An idempotency key has no spaces, so the two kinds of lock cannot meet.
	if release, err = o.keys.Queue(ctx, o.term, fmt.Sprintf("%s %q %q", req.Team, key, value)); err != nil {
		return nil, err
	}
	view := o.term.View()
	for _, phase := range []state.Phase{state.Running, state.Paused} {
		for sb := range view.TeamSandboxesIn(req.Team, phase) {
			if other, ok := sb.Metadata[key]; ok && other == value {
				release()
				return nil, fmt.Errorf("%w: sandbox %s has %.100q for %.100q", ErrNotUnique, sb.ID, value, key)
			}
		}
	}
	return release, nil
}
