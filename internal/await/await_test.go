package await

import (
	"testing"
	"time"
)

func TestPollIntervalGrowsWithTheCheckWithinItsBounds(t *testing.T) {
	for check, want := range map[time.Duration]time.Duration{
		0:                     20 * time.Millisecond,
		10 * time.Millisecond: 200 * time.Millisecond,
		time.Minute:           time.Second,
	} {
		if got := PollInterval(check); got != want {
			t.Errorf("after a check of %v the interval is %v, not %v", check, got, want)
		}
	}
}
