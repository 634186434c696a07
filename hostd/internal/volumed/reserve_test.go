package volumed

import (
	"slices"
	"testing"
)

func TestTheReserveIsFilledOnlyBetweenCaptures(t *testing.T) {
	r := newReserve(true)
	defer r.close()
	if r.touchMore() {
		t.Error("it filled before any capture could come")
	}
	r.fillSoon()
	r.timer.Stop()
	if !r.touchMore() || r.memory[0] == 0 {
		t.Error("it did not fill")
	}
	r.spend()
	if r.touchMore() || slices.Contains(r.memory[:reserveStep], 1) {
		t.Error("it kept or took pages during a capture")
	}
}
