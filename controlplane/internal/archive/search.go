package archive

import (
	"iter"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
)

// newest returns the key's rows with the highest orders up to most, over all segments. They are about n,
// and end between two orders. since leaves out the segments from before it.
func (r *Reader) newest(k key, most int64, n int, since time.Time) (hits []hit, more bool) {
	for _, s := range slices.Backward(r.segments) {
		if s.Last < since.Add(-skew).UnixMilli() || s.Oldest == 0 || s.Oldest > most || len(hits) == n && s.Newest < hits[n-1].order {
			continue
		}
		hits = append(hits, r.find(s.segment, k, most, n)...)
		slices.SortStableFunc(hits, func(a, b hit) int { return compareRows(row{order: a.order}, row{order: b.order}) })
		hits = hits[:min(len(hits), n)]
	}
	if len(hits) < n {
		return hits, false
	}
	if whole := slices.IndexFunc(hits, func(h hit) bool { return h.order == hits[n-1].order }); whole > 0 {
		return hits[:whole], true
	}
	return r.newest(k, most, 2*n, since)
}

// The number of rows that a listing reads at once begins small, and grows while the caller wants more.
const (
	firstBatch = 128
	lastBatch  = 8192
)

func orderOf(after state.Position) int64 {
	if after.ID == "" {
		return math.MaxInt64
	}
	return after.CreatedAt.UnixNano()
}

// listed yields the subjects that have the key, newest first, after the position.
func (r *Reader) listed(k key, after state.Position, since time.Time) iter.Seq[Subject] {
	return func(yield func(Subject) bool) {
		for n, most, more := firstBatch, orderOf(after), true; more && r.err == nil; n = min(4*n, lastBatch) {
			var hits []hit
			for hits, more = r.newest(k, most, n, since); len(hits) > 0; {
				order, equals := hits[0].order, map[string]Subject{}
				for ; len(hits) > 0 && hits[0].order == order; hits = hits[1:] {
					if s, ok := r.subjectOf(r.load(hits[0]), equals); ok {
						equals[s.ID] = s
					}
				}
				for _, id := range slices.Backward(slices.Sorted(maps.Keys(equals))) {
					if s := equals[id]; (after.ID == "" || newestFirst(after, s.Position()) < 0) && !yield(s) {
						return
					}
				}
				most = order - 1
			}
		}
	}
}

// subjectOf returns what an entry is about, unless that is among those known, or has expired.
func (r *Reader) subjectOf(e entry, known map[string]Subject) (Subject, bool) {
	switch {
	case e.Gone != nil:
		return *e.Gone, !r.expired(*e.Gone)
	case e.Activity != nil && known[e.Activity.Sandbox].ID == "":
		return r.FindSandbox(e.Activity.Sandbox)
	}
	return Subject{}, false
}

// Hint says which sandboxes a search is after, so that it can pass over most others.
type Hint struct {
	Live, Ended bool
	Cause       state.Cause
	Metadata    map[string]string
}

// Sandboxes yields the team's sandboxes, newest first, after the position. It yields all that the hint asks for,
// and may yield others of the team's. With the cause OutOfMemory it yields only those that have it.
func (r *Reader) Sandboxes(team string, after state.Position, hint Hint) iter.Seq[Subject] {
	var lists []iter.Seq[Subject]
	if hint.Ended || hint.Cause == OutOfMemory {
		lists = append(lists, r.listed(r.narrowest(team, after, hint), after, time.Time{}))
	}
	if hint.Live && hint.Cause == "" {
		lists = append(lists, converted(r.View.Sandboxes(team, after, false), ofSandbox))
	}
	return merged(lists, func(s Subject) bool { return s.Team == team && !s.IsSnapshot() && !r.expired(s) })
}

// narrowest returns the key, of those that the hint allows, whose next rows reach back the furthest.
func (r *Reader) narrowest(team string, after state.Position, hint Hint) key {
	const mostTried = 4
	var keys []key
	if hint.Cause != "" {
		keys = append(keys, causeKey(team, hint.Cause))
	}
	for _, name := range slices.Sorted(maps.Keys(hint.Metadata)) {
		keys = append(keys, metadataKey(team, name, hint.Metadata[name]))
	}
	if len(keys) == 0 {
		return teamKey(team)
	}
	best, reach := keys[0], int64(math.MaxInt64)
	if len(keys) == 1 || hint.Cause == OutOfMemory {
		return best
	}
	for _, k := range keys[:min(len(keys), mostTried)] {
		hits, more := r.newest(k, orderOf(after), firstBatch, time.Time{})
		if !more {
			return k
		}
		if last := hits[len(hits)-1].order; last < reach {
			best, reach = k, last
		}
	}
	return best
}

// Children yields the sandboxes and the snapshots whose parent is the given one, newest first, after the position.
func (r *Reader) Children(parent Subject, after state.Position) iter.Seq[Subject] {
	return merged([]iter.Seq[Subject]{
		r.listed(parentKey(parent.ID), after, parent.CreatedAt),
		converted(r.View.SandboxesFrom(parent.ID, after), ofSandbox),
		converted(r.View.SnapshotsOf(parent.ID, after), ofSnapshot),
	}, func(s Subject) bool { return s.Parent == parent.ID && s.Team == parent.Team })
}

func converted[T any](records iter.Seq[T], convert func(T) Subject) iter.Seq[Subject] {
	return func(yield func(Subject) bool) {
		for record := range records {
			if !yield(convert(record)) {
				return
			}
		}
	}
}

// merged yields what the lists hold and keep accepts, newest first. Of two with one ID, the earlier list's counts.
func merged(lists []iter.Seq[Subject], keep func(Subject) bool) iter.Seq[Subject] {
	return func(yield func(Subject) bool) {
		heads, nexts := make([]Subject, len(lists)), make([]func() (Subject, bool), len(lists))
		for i, list := range lists {
			next, stop := iter.Pull(list)
			defer stop()
			heads[i], _ = next()
			nexts[i] = next
		}
		for {
			var first Subject
			for _, s := range heads {
				if s.ID != "" && (first.ID == "" || newestFirst(s.Position(), first.Position()) < 0) {
					first = s
				}
			}
			if first.ID == "" || keep(first) && !yield(first) {
				return
			}
			for i := range heads {
				if heads[i].ID == first.ID {
					heads[i], _ = nexts[i]()
				}
			}
		}
	}
}
