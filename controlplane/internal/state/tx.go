package state

import (
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Bounds on the records of ended sandboxes. Changing one changes what a stored log means.
const (
	MaxEnded     = 10000
	EndedKeptFor = 24 * time.Hour
)

// ErrCaptureGone refuses a command that refers to a capture whose record has been removed.
var ErrCaptureGone = rpc.Errorf(rpc.NotFound, "the template or snapshot was deleted or replaced during the call")

// tx is a command's transaction. Its methods keep the invariants that span tables.
type tx struct {
	txn *txn
	// dropped lists captures that have lost a reference, or have just been added.
	dropped []string
	// stored lists captures that the command has marked durable.
	stored  []string
	changes Changes
	// growth is what the command adds to each team's usage.
	growth []teamUsage
	// replaces is the state that a snapshot is being loaded in place of.
	replaces *txn
	// tally, during countTogether, holds what is to be added to the counters.
	tally map[string]int
}

// view returns the state with the changes that the command has made so far.
func (tx *tx) view() View { return View{tx.txn} }

// releaseCaptures removes the records that nothing refers to any more.
func (tx *tx) releaseCaptures() (released bool) {
	// The list grows while it is read, as sized captures go with their source.
	for i := 0; i < len(tx.dropped); i++ {
		id := tx.dropped[i]
		tx.evictSizesIfGone(id)
		if cached.has(tx.txn, byCapture, id) || stranded.has(tx.txn, byCapture, id) {
			continue
		}
		c, ok := tx.view().Capture(id)
		if ok && c.SizeOf == "" && !tx.view().Images().holds(c) && !sandboxes.has(tx.txn, byCapture, id) && !snapshots.has(tx.txn, byCapture, id) && !templates.has(tx.txn, byCapture, id) {
			captures.delete(tx.txn, c)
			released = true
		}
	}
	return released
}

// needCapture is the check that every new reference to an existing capture must pass.
func (tx *tx) needCapture(id string) error {
	if c, ok := tx.view().Capture(id); !ok || c.Lost {
		return ErrCaptureGone
	}
	return nil
}

func (tx *tx) addCapture(c Capture) {
	captures.put(tx.txn, tx.inheritLinks(c))
	tx.dropped = append(tx.dropped, c.ID)
}

func (tx *tx) count(key string, delta int) {
	if tx.tally != nil {
		tx.tally[key] += delta
		return
	}
	tx.countIn(counters, key, delta)
}

func (tx *tx) countIn(t table[counter], key string, delta int) {
	c, _ := t.first(tx.txn, byID, key)
	if c = (counter{key, c.n + delta}); c.n == 0 {
		t.delete(tx.txn, c)
	} else {
		t.put(tx.txn, c)
	}
}

// countTogether calls f, which reads no counter, and then writes each that it has changed once.
func (tx *tx) countTogether(f func()) {
	tally := map[string]int{}
	tx.tally = tally
	f()
	tx.tally = nil
	for key, delta := range tally {
		tx.count(key, delta)
	}
}

// countSandbox adds the sandbox n times to the counters that it belongs in.
func (tx *tx) countSandbox(sb Sandbox, n int) {
	if tx.count(sb.counterKey(), n); sb.Phase == Running {
		tx.count(runningDiskCounter(sb.Team), n*sb.Machine.DiskMiB)
	}
}

func (tx *tx) putSandbox(sb Sandbox) {
	if old, ok := tx.view().SandboxByID(sb.ID); ok {
		tx.countSandbox(old, -1)
		tx.use(old.Team, -1, old.Usage())
		tx.dropped = append(tx.dropped, old.Capture)
		tx.keepFallback(old, &sb)
		tx.noteTransition(old, sb)
	}
	sb.Displaced = sb.Displaced && sb.Dozing
	sb.Idle = sb.Idle && sb.Displaced
	tx.countSandbox(sb, 1)
	tx.use(sb.Team, 1, sb.Usage())
	sandboxes.put(tx.txn, sb)
}

func (tx *tx) deleteSandbox(sb Sandbox) {
	tx.countSandbox(sb, -1)
	tx.use(sb.Team, -1, sb.Usage())
	tx.dropped = append(tx.dropped, sb.Capture)
	tx.forgetOldestCheckpoint(sb.ID)
	sandboxes.delete(tx.txn, sb)
}

// endSandbox leaves only what is needed to say why the sandbox ended.
func (tx *tx) endSandbox(sb Sandbox, end End) {
	if sb.Phase == Warm {
		tx.deleteSandbox(sb)
		return
	}
	sb.Phase, sb.End = Ended, end
	sb.Capture, sb.Snapshot, sb.Env, sb.Egress, sb.Dozing = "", "", nil, Egress{}, false
	tx.putSandbox(sb)
	for _, s := range slices.Collect(tx.view().Checkpoints(sb.ID)) {
		tx.deleteSnapshot(s.ID)
	}
	for {
		oldest, _ := sandboxes.first(tx.txn, byEnd+"_prefix", "")
		if tx.view().counted(endedCounter) <= MaxEnded && end.At.Sub(oldest.End.At) <= EndedKeptFor {
			return
		}
		tx.deleteSandbox(oldest)
	}
}

// deleteSnapshot hands the snapshot's descendants to its parent.
func (tx *tx) deleteSnapshot(id string) {
	s, ok := snapshots.first(tx.txn, byID, id)
	if !ok {
		return
	}
	for _, child := range slices.Collect(snapshots.where(tx.txn, byParent, id)) {
		child.Parent = s.Parent
		snapshots.put(tx.txn, child)
	}
	for _, sb := range slices.Collect(sandboxes.where(tx.txn, byParent, id)) {
		sb.Snapshot = s.Parent
		tx.putSandbox(sb)
	}
	tx.dropped = append(tx.dropped, s.Capture)
	tx.use(s.Team, -1, tx.view().snapshotUsage(s))
	tx.changeSnapshot(s, snapshots.delete)
	tx.noteDeleted(s)
}

func (tx *tx) putTemplate(t Template) {
	if old, ok := templates.first(tx.txn, byID, t.ID); ok {
		tx.dropped = append(tx.dropped, old.captures()...)
		tx.use(old.Team, -1, old.usage())
	}
	tx.use(t.Team, 1, t.usage())
	templates.put(tx.txn, t)
}

func (tx *tx) dropWarm(p Pool) {
	for _, sb := range slices.Collect(tx.view().SandboxesOf(p, Warm)) {
		tx.deleteSandbox(sb)
	}
}
