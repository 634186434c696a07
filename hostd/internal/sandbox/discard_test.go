package sandbox

import (
	"testing"
	"time"
)

func TestADiscardFollowsActivityAndLeavesAnIdleGuestAsleep(t *testing.T) {
	for _, c := range []struct {
		name         string
		since, quiet time.Duration
		want         bool
	}{
		{"it has just gone quiet", 10 * time.Second, 2 * time.Second, true},
		{"it is still at work", 10 * time.Second, 0, false},
		{"it has been at work for long", discardInterval, 0, true},
		{"it has done nothing since the last", 2 * time.Second, 4 * time.Second, false},
		{"it is idle", time.Hour, time.Minute, false},
	} {
		now := time.Now()
		if got := (&discards{coveredUntil: now.Add(-c.since)}).due(now, c.quiet); got != c.want {
			t.Errorf("%s: got %v", c.name, got)
		}
	}
}

func TestAReclaimNeitherCausesNorCancelsADiscard(t *testing.T) {
	now := time.Now()
	for quiet, want := range map[time.Duration]bool{2 * time.Minute: false, workWindow: true} {
		d := &discards{coveredUntil: now.Add(-time.Minute)}
		d.ignoreReclaim(now, quiet)
		if got := d.due(now.Add(2*workWindow), workWindow); got != want {
			t.Errorf("after a reclaim from a guest that was quiet for %v: got %v", quiet, got)
		}
	}
}
