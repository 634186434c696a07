package archive

import (
	"fmt"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Use is what a sandbox has used and done, over all its runs.
type Use struct {
	hostrpc.Totals
	Running time.Duration
	// Unreported counts the runs that are over, and whose host has not told of their end.
	Unreported int
	// Unread says that a guest could not be asked for its last events.
	Unread bool
}

// since yields the segments that can have entries about the sandbox, oldest first.
func (r *Reader) since(s Subject) iter.Seq[status] {
	return func(yield func(status) bool) {
		for _, segment := range r.segments {
			if segment.Last >= s.CreatedAt.Add(-skew).UnixMilli() && !yield(segment) {
				return
			}
		}
	}
}

// activity returns the item that a row leads to, if it is one of the sandbox's.
func (r *Reader) activity(h hit, id string) (hostrpc.Activity, bool) {
	if e := r.load(h); e.Activity != nil && e.Activity.Sandbox == id {
		return e.Activity.Activity, true
	}
	return hostrpc.Activity{}, false
}

func (r *Reader) stepsIn(segment status, id string) (steps []Step) {
	for _, h := range r.all(segment.segment, stepKey(id)) {
		if e := r.load(h); e.Step != nil && e.Step.Sandbox == id {
			steps = append(steps, *e.Step)
		}
	}
	return steps
}

// Use adds up a sandbox's runs. It reads only the last item of each, and the first of the first.
func (r *Reader) Use(s Subject) (u Use) {
	// over holds the epochs of the runs that have ended.
	over, items := map[uint64]bool{}, map[uint64][]hit{}
	last := func(epoch uint64) (item hostrpc.Activity, ok bool) {
		for i := len(items[epoch]) - 1; i >= 0 && !ok; i-- {
			item, ok = r.activity(items[epoch][i], s.ID)
		}
		return item, ok
	}
	if end := s.End.At; !s.RunningSince.IsZero() && end.IsZero() {
		u.Running = time.Since(s.RunningSince)
	} else if !s.RunningSince.IsZero() {
		u.Running, over[s.Epoch] = end.Sub(s.RunningSince), true
	}
	allReported := func() bool {
		return !slices.ContainsFunc(slices.Collect(maps.Keys(over)), func(epoch uint64) bool {
			item, _ := last(epoch)
			return !item.Final
		})
	}
	for segment := range r.since(s) {
		if s.Phase == state.Ended && segment.Began > s.End.At.Add(skew).UnixMilli() && allReported() {
			break
		}
		for _, step := range r.stepsIn(segment, s.ID) {
			if step.Epoch != 0 {
				u.Running, over[step.Epoch] = u.Running+step.At.Sub(step.RunningSince), true
			}
		}
		for _, h := range slices.Backward(r.all(segment.segment, activityKey(s.ID))) {
			items[uint64(h.order)] = append(items[uint64(h.order)], h)
		}
	}
	for epoch := range over {
		if item, _ := last(epoch); !item.Final {
			u.Unreported++
		}
	}
	for i, epoch := range slices.Sorted(maps.Keys(items)) {
		item, _ := last(epoch)
		t := item.Totals
		if i == 0 && len(r.Missing(s.CreatedAt)) == 0 && s.CreatedAt.After(r.Horizon()) {
			t.CPUMillis -= r.warmCPU(s, items[epoch])
		}
		u.CPUMillis, u.Commands, u.OOMKills = u.CPUMillis+max(0, t.CPUMillis), u.Commands+t.Commands, u.OOMKills+t.OOMKills
		if u.PeakMemoryMiB, u.Unread = max(u.PeakMemoryMiB, t.PeakMemoryMiB), u.Unread || item.Unread; t.OOMCommand != "" {
			u.OOMCommand = t.OOMCommand
		}
	}
	u.Running, u.PeakMemoryMiB = max(0, u.Running), min(u.PeakMemoryMiB, s.Machine.MemoryMiB)
	return u
}

// warmCPU returns what the VM had used when the sandbox was created, as one from a pool has.
func (r *Reader) warmCPU(s Subject, items []hit) (millis int64) {
	for _, h := range items {
		item, ok := r.activity(h, s.ID)
		if !ok {
			continue
		}
		own := 0.0
		for _, span := range item.CPU {
			own += span.Since(s.CreatedAt)
		}
		if millis = item.Totals.CPUMillis - int64(own); own > 0 {
			break
		}
	}
	return millis
}

// Lacks says, for people, what a sandbox's record lacks.
func (r *Reader) Lacks(s Subject, u Use) []string {
	missing := r.Missing(s.CreatedAt)
	if s.CreatedAt.Before(r.Horizon()) {
		missing = append(missing, "What the sandbox did before "+Stamp(r.Horizon())+" may no longer be counted.")
	}
	if u.Unreported > 0 && len(missing) == 0 {
		missing = append(missing, fmt.Sprintf("Its host has not reported the end of %d of its runs, so the last commands and CPU time of those are missing.", u.Unreported))
	}
	if u.Unread {
		missing = append(missing, "The guest did not answer when a run ended, so its last commands may be missing.")
	}
	return missing
}

// History returns a sandbox's steps and its hosts' items, each oldest first. Items are read from the given
// end, until they hold more than most events that wanted accepts. Each line of a run's egress log is in only one
// of them, with its latest figures.
func (r *Reader) History(s Subject, backward bool, most int, wanted func(hostrpc.Event) bool) (steps []Step, items []Item) {
	var hits []hit
	for segment := range r.since(s) {
		steps = append(steps, r.stepsIn(segment, s.ID)...)
		found := r.all(segment.segment, activityKey(s.ID))
		slices.Reverse(found)
		hits = append(hits, found...)
	}
	slices.SortFunc(steps, func(a, b Step) int { return a.At.Compare(b.At) })
	if backward {
		slices.Reverse(hits)
	}
	type lineOfRun struct {
		epoch uint64
		line  hostrpc.EgressLine
	}
	lines := map[lineOfRun]*hostrpc.EgressLine{}
	for _, h := range hits {
		e := r.load(h)
		if e.Activity == nil || e.Activity.Sandbox != s.ID {
			continue
		}
		item := Item{e.Activity.Activity, time.UnixMilli(e.At)}
		// The copies let go of the room of what is left out, which for a week of one sandbox can be gigabytes.
		item.Events = slices.Clone(slices.DeleteFunc(item.Events, func(e hostrpc.Event) bool { return most < 0 || !wanted(e) }))
		item.Egress = slices.Clone(slices.DeleteFunc(item.Egress, func(l hostrpc.EgressLine) bool {
			kept := lines[lineOfRun{item.Epoch, l.Subject()}]
			if kept != nil && !backward {
				*kept = l
			}
			return kept != nil
		}))
		for i, l := range item.Egress {
			lines[lineOfRun{item.Epoch, l.Subject()}] = &item.Egress[i]
		}
		// A line of the egress log has its latest figures in a later item, so going forward reads on for those.
		if items, most = append(items, item), most-len(item.Events); most < 0 && backward {
			break
		}
	}
	if backward {
		slices.Reverse(items)
	}
	return steps, items
}

// Item is one of a host's, with the time at which it was recorded.
type Item struct {
	hostrpc.Activity
	At time.Time
}
