package volumed

import (
	"slices"
	"testing"
	"time"
)

func TestTheReserveIsFilledOnlyBetweenCaptures(t *testing.T) {
	r := newReserve(true)
	defer r.close()
	if r.touchMore() {
		t.Error("it filled before any capture could come")
	}
	r.fillSoon()
	r.busy.Note()
	if r.touchMore() {
		t.Error("it filled while requests came")
	}
	r.timer.Stop()
	if !r.touchMore() || r.memory[0] == 0 {
		t.Error("it did not fill")
	}
	r.spend()
	if r.touchMore() || slices.Contains(r.memory[:reserveStep], 1) {
		t.Error("it kept or took pages during a capture")
	}
}

func TestTheReserveIsGivenBackWhenUnusedOrNeeded(t *testing.T) {
	r := newReserve(true)
	defer r.close()
	fill := func() bool {
		r.fillSoon()
		r.timer.Stop()
		return r.touchMore()
	}
	if !fill() || r.expire(time.Now()) || r.memory[0] == 0 {
		t.Error("it was not kept for a capture")
	}
	if !r.expire(time.Now().Add(reserveTime)) || r.memory[0] != 0 || r.touchMore() {
		t.Error("it outlasted its time")
	}
	fill()
	if r.forgo(time.Now()); r.memory[0] != 0 || fill() {
		t.Error("it has pages though memory is short")
	}
	if r.forgo(time.Now().Add(-2 * reserveTime)); !fill() {
		t.Error("it did not fill after the shortage")
	}
}
