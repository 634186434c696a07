// Package pressure measures a host's memory, and decides what to do as it runs short.
package pressure

import (
	"cmp"
	"runtime"
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Level is how short memory is. Each level includes the measures of those before it.
type Level int

// The levels.
const (
	Normal     Level = iota
	Reclaiming       // idle guests give up their page cache at once
	Refusing         // no new sandbox starts
	Pausing          // idle sandboxes are paused
	Freezing         // guests that grow are frozen
)

func (l Level) String() string {
	return [...]string{"normal", "reclaiming", "refusing", "pausing", "freezing"}[l]
}

const (
	minStepBytes = 32 << 20
	maxStepBytes = 4 << 30
	// startBytes is set aside for each VM that is starting, and so has yet to touch its memory.
	startBytes = 32 << 20
	// growthPerCPU is the most bytes a second that guests are taken to touch.
	growthPerCPU = 1 << 30

	// MinIdle is how long a sandbox must have been idle to be paused as such.
	MinIdle = 5 * time.Second
	// MaxFreeze is how long a guest stays frozen before a busy one is paused to make room.
	MaxFreeze = 30 * time.Second
)

// Reading is the state of the host's memory, in bytes. Page cache counts as available.
type Reading struct {
	Limit, Used, Available int64
	// Rise is about how much Used has grown in the last minute.
	Rise int64
}

// capacity is the memory that sandboxes can have: the limit, less what other programs have taken.
func (r Reading) capacity() int64 { return r.Used + r.Available }

// step is the unit of the thresholds.
func (r Reading) step() int64 { return min(max(r.capacity()/20, minStepBytes), maxStepBytes) }

func (r Reading) level() Level { return Level(min(max(5-r.Available/r.step(), 0), int64(Freezing))) }

// Interval returns how soon to read again, so that guests cannot use up the last step between two readings.
func (r Reading) Interval() time.Duration {
	seconds := float64(r.Available-r.step()) / float64(2*growthPerCPU*int64(runtime.NumCPU()))
	return time.Duration(min(max(seconds, 0.01), 1) * float64(time.Second))
}

// Guest is what the policy knows of a running sandbox.
type Guest struct {
	// Private is the memory that ending its VM would free, and Configured the most that it can have.
	Private, Configured int64
	// Growing says that it has just taken more memory.
	Growing bool
	// Called says that it has open requests, which a pause would cut.
	Called bool
	// Idle is how long it has had no request and done no work.
	Idle time.Duration
	// Order is the order in force, and FrozenFor how long the guest has been frozen by it.
	Order
	FrozenFor time.Duration
}

// Order is what is to happen to a guest.
type Order struct {
	Freeze bool
	Evict  hostrpc.Eviction
}

// Plan is the policy's answer to one reading.
type Plan struct {
	Reading
	Level Level
	// Orders has an entry for each guest.
	Orders []Order
}

// Admits reports whether a VM may start beside those that are starting. A resume needs less room,
// or a host that is full of idle sandboxes would neither pause one nor wake another.
func (p Plan) Admits(starting int, resume bool) bool {
	available := p.Available - int64(starting)*startBytes
	if resume {
		return available >= 3*p.step()
	}
	return p.Level < Refusing && available >= 4*p.step()
}

// Decide makes the plan.
func Decide(r Reading, guests []Guest) Plan {
	p := Plan{Reading: r, Level: r.level(), Orders: make([]Order, len(guests))}
	wanted := p.freeze(guests)
	// Once begun, pausing goes on until sandboxes are admitted again, so that it does not start and stop at one threshold.
	if p.Level < Pausing && (p.Level < Refusing || !slices.ContainsFunc(guests, func(g Guest) bool { return g.Evict == hostrpc.EvictIdle })) {
		return p
	}
	missing := max(wanted, 4*r.step()) - r.Available
	missing = p.evict(guests, missing, hostrpc.EvictIdle, func(a, b Guest) int { return cmp.Compare(b.Idle, a.Idle) })

	overdue := slices.ContainsFunc(guests, func(g Guest) bool { return g.FrozenFor >= MaxFreeze })
	if p.Level == Freezing && (overdue || r.Available < r.step()/4) {
		p.evict(guests, missing, hostrpc.EvictBusy, func(a, b Guest) int {
			return cmp.Or(trueFirst(!a.Called, !b.Called), cmp.Compare(b.Private, a.Private))
		})
	}
	return p
}

// freeze stops the guests that grow, and returns the available memory at which none would be stopped.
//
// The largest may go on until the last step. If all grew together, none could finish and give its
// memory back; so while use is rising fast, the others stop early enough to leave it room.
func (p *Plan) freeze(guests []Guest) (wanted int64) {
	growing := func(g Guest) bool { return g.Growing || g.Freeze }
	first := -1
	for i, g := range guests {
		if growing(g) && (first < 0 || g.Private > guests[first].Private) {
			first = i
		}
	}
	if first < 0 {
		return 0
	}
	needed := 2*p.step() + max(0, min(guests[first].Configured-guests[first].Private, p.Rise, p.capacity()/2))
	for i, g := range guests {
		if growing(g) && (p.Available < p.step() || p.Available < needed && i != first) {
			p.Orders[i].Freeze, p.Level, wanted = true, Freezing, needed
		}
	}
	return wanted
}

// evict orders guests to be paused until they free the missing bytes, and returns what is still missing. Those that have
// that order already come first, since their pause may have begun.
func (p *Plan) evict(guests []Guest, missing int64, kind hostrpc.Eviction, order func(a, b Guest) int) int64 {
	var candidates []int
	for i, g := range guests {
		if idle := g.Idle >= MinIdle && !g.Freeze && !p.Orders[i].Freeze; idle == (kind == hostrpc.EvictIdle) {
			candidates = append(candidates, i)
		}
	}
	slices.SortStableFunc(candidates, func(i, j int) int {
		return cmp.Or(trueFirst(guests[i].Evict == kind, guests[j].Evict == kind), order(guests[i], guests[j]))
	})
	for _, i := range candidates {
		if missing <= 0 {
			break
		}
		p.Orders[i].Evict, missing = kind, missing-guests[i].Private
	}
	return missing
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}
