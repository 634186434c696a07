package sizes

import (
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// evictionBatch bounds one command.
const evictionBatch = 1024

// TouchInterval is how far the recorded use of something that is kept for that long may lag behind
// its last use. It keeps most creates from writing the record.
func TouchInterval(keep time.Duration) time.Duration { return min(time.Hour, keep/4) }

// touch records a use of one size's captures.
func (o *Owner) touch(booted []state.Capture) {
	if !slices.ContainsFunc(booted, func(c state.Capture) bool { return time.Since(time.Unix(c.Used, 0)) > TouchInterval(o.keep) }) {
		return
	}
	touch := state.TouchSizedCaptures{At: term.Now().Unix()}
	for _, c := range booted {
		touch.IDs = append(touch.IDs, c.ID)
	}
	o.term.Jobs.Start("touch "+booted[0].ID, func() error { return o.term.Log.Apply(touch) })
}

func (o *Owner) expiry(c state.Capture) time.Time {
	return time.Unix(c.Used+1, 0).Add(o.keep + TouchInterval(o.keep))
}

// unused returns some of the captures that have expired.
func (o *Owner) unused(view state.View, at time.Time) (victims []string) {
	for c := range view.SizedByUse() {
		if o.expiry(c).After(at) || len(victims) == evictionBatch {
			break
		}
		victims = append(victims, c.ID)
	}
	return victims
}

// evictUnused is the duty that evicts the sizes that nobody uses.
func (o *Owner) evictUnused(view state.View, at time.Time) time.Time {
	for oldest := range view.SizedByUse() {
		if next := o.expiry(oldest); next.After(at) {
			return next
		}
		o.term.Jobs.Start("evict sizes", o.evictExpired)
		break
	}
	return time.Time{}
}

func (o *Owner) evictExpired() error {
	for {
		victims := o.unused(o.term.View(), time.Now())
		if len(victims) == 0 {
			return nil
		}
		if err := o.term.Log.Apply(state.EvictSizedCaptures{IDs: victims}); err != nil {
			return err
		}
	}
}
