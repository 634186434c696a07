package await

import (
	"testing"
	"time"
)

func TestRestGrowsWithTheLookWithinItsBounds(t *testing.T) {
	for look, want := range map[time.Duration]time.Duration{
		0:                     20 * time.Millisecond,
		10 * time.Millisecond: 200 * time.Millisecond,
		time.Minute:           time.Second,
	} {
		if got := Rest(look); got != want {
			t.Errorf("after a look of %v the rest is %v, not %v", look, got, want)
		}
	}
}
