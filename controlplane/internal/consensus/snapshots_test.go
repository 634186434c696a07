package consensus

import (
	"slices"
	"testing"

	"github.com/hashicorp/raft"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/testkit/ensure"
)

// sizedSnapshots says that the newest snapshot has that size.
type sizedSnapshots struct {
	raft.SnapshotStore
	size int64
}

func (s sizedSnapshots) List() ([]*raft.SnapshotMeta, error) {
	return []*raft.SnapshotMeta{{Size: s.size}}, nil
}

func TestALargerStateIsSavedLessOften(t *testing.T) {
	ensure.NoError(t, leadOnce(t, t.TempDir(), 1001, func(n *Node, _ state.View, _ uint64) {
		for size, want := range map[int64][2]uint64{1 << 20: {8192, 10240}, 4 << 30: {1 << 20, 1 << 20}} {
			paced := &Node{raft: n.raft, fsm: &fsm{snapshots: sizedSnapshots{size: size}}}
			ensure.NoError(t, paced.paceSnapshots())
			if c := n.raft.ReloadableConfig(); [2]uint64{c.SnapshotThreshold, c.TrailingLogs} != want {
				t.Errorf("after a snapshot of %d bytes, the configuration is %+v", size, c)
			}
		}
	}))
}

// watchedLog has the entries from 1 to 10,000, and notes what it is asked to delete.
type watchedLog struct {
	raft.LogStore
	deleted [][2]uint64
}

func (*watchedLog) FirstIndex() (uint64, error) { return 1, nil }
func (*watchedLog) LastIndex() (uint64, error)  { return 10_000, nil }

func (l *watchedLog) DeleteRange(first, last uint64) error {
	l.deleted = append(l.deleted, [2]uint64{first, last})
	return nil
}

func TestOnlyTheBeginningOfTheLogIsDeletedInBatches(t *testing.T) {
	for span, want := range map[[2]uint64][][2]uint64{
		{1, 9000}:   {{1, 4096}, {4097, 8192}, {8193, 9000}},
		{1, 4096}:   {{1, 4096}},
		{1, 4097}:   {{1, 4096}, {4097, 4097}},
		{2, 10_000}: {{2, 10_000}},
		{1, 10_000}: {{1, 10_000}},
	} {
		var log watchedLog
		ensure.NoError(t, trimmedInBatches{&log}.DeleteRange(span[0], span[1]))
		if !slices.Equal(log.deleted, want) {
			t.Errorf("%v was deleted as %v, want %v", span, log.deleted, want)
		}
	}
}
