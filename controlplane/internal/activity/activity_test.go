package activity

import (
	"math"
	"testing"
	"time"
)

func newLog() (_ *Log, now *time.Time) {
	now = new(time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC))
	return New(func() time.Time { return *now }), now
}

func TestCountsGoToTheirTeamAndStepAndThenExpire(t *testing.T) {
	l, now := newLog()
	l.Started("a", 3)
	*now = now.Add(20 * time.Second)
	l.Started("b", 4)
	l.Failed("b", "platform")

	a, all := l.Read("a", 5*time.Minute), l.Read(AllTeams, 5*time.Minute)
	if len(a.Steps) != 5 || a.StepSeconds != 5 || a.Steps[0].Starts != 3 || a.Total.Starts != 3 || len(a.Total.Failures) != 0 {
		t.Errorf("team a has %+v", a)
	}
	if last := all.Steps[4]; all.Total.Starts != 7 || last.Starts != 4 || last.Failures["platform"] != 1 || !last.At.Equal(*now) {
		t.Errorf("the cluster has %+v", all)
	}

	// This start falls on the place in the ring that team b's had.
	*now = now.Add(5 * time.Minute)
	l.Started("b", 1)
	if short, long := l.Read("b", 5*time.Minute), l.Read("b", time.Hour); len(short.Steps) != steps || short.Total.Starts != 1 || long.Total.Starts != 5 {
		t.Errorf("after five minutes, the totals are %+v and %+v", short.Total, long.Total)
	}

	*now = now.Add(2 * time.Hour)
	l.Started("c", 1)
	if got := l.Read(AllTeams, time.Hour).Total.Starts; got != 1 || len(l.teams) != 2 {
		t.Errorf("after two hours there are %d starts, and %d histories", got, len(l.teams))
	}
}

func TestPercentilesAreWithinATenth(t *testing.T) {
	for _, unit := range []time.Duration{3 * time.Microsecond, 70 * time.Microsecond, time.Millisecond, time.Second} {
		l, now := newLog()
		for i := 1000; i > 0; i-- {
			l.Took("a", "create", time.Duration(i)*unit)
			*now = now.Add(100 * time.Millisecond)
		}
		l.Took("a", "pause", 0)
		got, unitMS := l.Read("a", 15*time.Minute).Total.Latencies["create"], unit.Seconds()*1000
		if got.Count != 1000 || math.Abs(got.P50MS/(500*unitMS)-1) > 0.1 || math.Abs(got.P99MS/(990*unitMS)-1) > 0.1 {
			t.Errorf("1 to 1,000 times %v give %+v", unit, got)
		}
	}
}

func TestAClockThatIsSetBackLeavesAStep(t *testing.T) {
	l, now := newLog()
	*now = now.Add(-time.Hour)
	if a := l.Read("a", time.Hour); len(a.Steps) != 1 {
		t.Errorf("got %+v", a)
	}
}
