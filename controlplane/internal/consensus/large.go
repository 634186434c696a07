package consensus

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/warren-vm/warren/internal/await"
)

// largeEntries counts the bytes of the log's large entries, such as hosts' activity. Raft trims its log by the number of
// entries alone, which would let those fill a disk.
type largeEntries struct {
	// bytes counts those since the last round of trimLargeEntries, and due receives once it has reached limit.
	bytes, limit atomic.Int64
	due          chan struct{}
}

func (l *largeEntries) note(bytes int) {
	if bytes > snapshotBytesPerEntry && l.bytes.Add(int64(bytes)) >= l.limit.Load() {
		await.Nudge(l.due)
	}
}

// keepTrimming runs trimLargeEntries until stop is called.
func (n *Node) keepTrimming(ctx context.Context) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	wg.Go(func() { n.trimLargeEntries(ctx) })
	return func() { cancel(); wg.Wait() }
}

// trimLargeEntries keeps the large entries of the log to two rounds, until ctx ends. A round is the archive's LogBytes, or
// the size of a snapshot if that is more, so that snapshots never take more writing than the log does.
func (n *Node) trimLargeEntries(ctx context.Context) {
	large := &n.fsm.large
	// The round began with this entry. Those from it on stay, for followers that are a little behind.
	var began uint64
	for {
		select {
		case <-large.due:
		case <-ctx.Done():
			return
		}
		index, size := n.newestSnapshot()
		if large.limit.Store(max(n.fsm.archive.LogBytes(), size)); large.bytes.Load() < large.limit.Load() {
			continue
		}
		keepFrom := began
		began = n.fsm.applied.Load()
		if large.bytes.Store(0); index < keepFrom || keepFrom == 0 {
			_ = n.Compact() // Raft logs a failure, and the next round makes up for it
			index, _ = n.newestSnapshot()
		}
		// The snapshot's last entry stays, since a leader compares its own log with that one.
		if first, err := n.log.FirstIndex(); err == nil && first < min(keepFrom, index) {
			_ = trimmedInBatches{n.log}.DeleteRange(first, min(keepFrom, index)-1) // a log that cannot be written fails Raft's next append too
		}
	}
}

// newestSnapshot returns zeros if there is none that can be read.
func (n *Node) newestSnapshot() (index uint64, size int64) {
	if saved, err := n.fsm.snapshots.List(); err == nil && len(saved) > 0 {
		return saved[0].Index, saved[0].Size
	}
	return 0, 0
}
