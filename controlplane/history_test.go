package controlplane_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/anishathalye/porcupine"
)

// This file says what a history of calls on one sandbox may look like.

type verb string

const (
	verbRead     verb = "read"
	verbWrite    verb = "write"
	verbGet      verb = "get"
	verbPause    verb = "pause"
	verbResume   verb = "resume"
	verbRollback verb = "rollback"
	verbDelete   verb = "delete"
	// verbRestore is no call. It stands for a restore that the sandbox has told of.
	verbRestore verb = "restore"
)

type outcome string

const (
	succeeded outcome = "ok"
	sawPaused outcome = "paused"
	sawGone   outcome = "gone"
	// unknown is for a call that may take effect at any later time, or never.
	unknown outcome = "unknown"
)

// event is a call with its result. A value is what was written or read, and an epoch is that of the
// VM which answered.
type event struct {
	verb    verb
	outcome outcome
	value   string
	epoch   uint64
}

// abstract is a sandbox as its callers may take it to be.
type abstract struct {
	paused, deleted bool
	value           string
	// epoch is the lowest that may still answer.
	epoch uint64
}

const (
	// initial is the value in the snapshot that every rollback goes to.
	initial = "initial"
	// earlier is the value after a restore, until it is read.
	earlier = "?"
)

// step reports whether the event can happen to the sandbox, and returns what that then is.
func (s abstract) step(e event) (bool, abstract) {
	traffic := e.verb == verbRead || e.verb == verbWrite
	switch {
	case e.outcome == sawGone:
		return s.deleted, s
	case e.outcome == sawPaused:
		return s.paused && !s.deleted, s
	// A delete does not wait for a host that is out of reach, so a VM can outlive it.
	case s.deleted && !traffic, s.paused && (traffic || e.verb == verbGet || e.verb == verbPause):
		return e.outcome == unknown, s
	case traffic && e.outcome == succeeded:
		if e.epoch < s.epoch || e.verb == verbRead && e.value != s.value && s.value != earlier {
			return false, s
		}
		s.epoch = e.epoch
	}
	switch e.verb {
	case verbRead, verbWrite:
		s.value = e.value
	case verbPause:
		s.paused = true
	case verbResume:
		s.paused = false
	case verbRollback:
		s.paused, s.value, s.epoch = false, initial, s.epoch+1
	case verbRestore:
		s.value, s.epoch = earlier, s.epoch+1
	case verbDelete:
		s.deleted = true
	}
	return true, s
}

var sandboxModel = porcupine.Model{
	Init: func() any { return abstract{value: initial} },
	Step: func(state, input, _ any) (bool, any) { return state.(abstract).step(input.(event)) },
}

// history records the calls on one sandbox.
type history struct {
	mu       sync.Mutex
	began    time.Time
	ops      []porcupine.Operation
	restores int
}

// add records an event that began at that time and has just ended.
func (h *history) add(called time.Time, e event) {
	op := porcupine.Operation{Input: e, Call: int64(called.Sub(h.began)), Return: int64(time.Since(h.began))}
	if e.outcome == unknown {
		op.Return = math.MaxInt64
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if e.outcome != unknown || e.verb != verbRead && e.verb != verbGet {
		h.ops = append(h.ops, op)
	}
}

// openChanges counts the pauses, resumes, rollbacks and deletes that got no answer.
func (h *history) openChanges() (n int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, op := range h.ops {
		if e := op.Input.(event); e.outcome == unknown && e.verb != verbWrite {
			n++
		}
	}
	return n
}

// told records the restores that a reply has told of for the first time. The last came after at.
func (h *history) told(count int, at time.Time) {
	h.mu.Lock()
	news := count - h.restores
	h.restores = max(h.restores, count)
	h.mu.Unlock()
	for ; news > 0; news-- {
		h.add(at, event{verb: verbRestore, outcome: succeeded})
		at = h.began
	}
}

func (h *history) check() porcupine.CheckResult {
	// A write that nobody saw can be taken to come last, and would only slow the search.
	ops := slices.DeleteFunc(slices.Clone(h.ops), func(op porcupine.Operation) bool {
		e := op.Input.(event)
		return e.verb == verbWrite && e.outcome == unknown && !slices.ContainsFunc(h.ops, func(other porcupine.Operation) bool {
			return other.Input.(event).verb == verbRead && other.Input.(event).value == e.value
		})
	})
	return porcupine.CheckOperationsTimeout(sandboxModel, ops, 2*time.Minute)
}

func (h *history) String() string {
	var b strings.Builder
	for _, op := range h.ops {
		fmt.Fprintf(&b, "%v to %v: %+v\n", time.Duration(op.Call), time.Duration(op.Return), op.Input)
	}
	return b.String()
}
