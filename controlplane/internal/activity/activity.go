// Package activity counts starts, latencies and failures over the last hour, for each team and for the
// whole cluster. Its memory grows with the teams that are active, and not with what they do.
package activity

import (
	"maps"
	"math"
	"slices"
	"sync"
	"time"
)

// AllTeams stands for the whole cluster. No team has this name.
const AllTeams = ""

// steps is the number of steps in every window.
const steps = 60

// Windows are the spans of time that can be read, shortest first.
var Windows = [...]time.Duration{5 * time.Minute, 15 * time.Minute, time.Hour}

// binsPerDoubling makes a bin of latencies 19% wide, so that its middle is within 9% of all that it holds.
const binsPerDoubling = 4

type kind uint8

const (
	start kind = iota
	latency
	failure
)

// counter says what is counted. It is small, because each step of each team has many.
type counter struct {
	kind kind
	// name is an index of Log.names: an operation or a cause.
	name uint8
	// bin is set for a latency.
	bin uint8
}

type count struct {
	counter
	n uint32
}

// step holds the counts of one span of time, which is the number-th of its length since 1970.
type step struct {
	number int64
	counts []count
}

func (s *step) add(c counter, n uint32) {
	if i := slices.IndexFunc(s.counts, func(have count) bool { return have.counter == c }); i >= 0 {
		s.counts[i].n += n
	} else {
		s.counts = append(s.counts, count{c, n})
	}
}

// history has a ring of steps for each window.
type history struct {
	rings [len(Windows)][steps]step
	last  time.Time
}

// Log is safe for concurrent use. Operations and causes must be constants: it tells 256 of them apart.
type Log struct {
	now   func() time.Time
	since time.Time

	mu    sync.Mutex
	teams map[string]*history
	names []string
	swept time.Time
}

// New returns a log that counts from now on.
func New(now func() time.Time) *Log {
	return &Log{now: now, since: now(), swept: now(), teams: map[string]*history{}}
}

// Started counts sandboxes that have begun to run.
func (l *Log) Started(team string, n int) { l.add(team, start, "", 0, uint32(n)) }

// Took notes how long an operation took.
func (l *Log) Took(team, operation string, elapsed time.Duration) {
	l.add(team, latency, operation, uint8(binsPerDoubling*math.Log2(float64(max(1, elapsed.Microseconds())))), 1)
}

// Failed counts a failure.
func (l *Log) Failed(team, cause string) { l.add(team, failure, cause, 0, 1) }

func (l *Log) add(team string, k kind, name string, bin uint8, n uint32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := l.now()
	l.forgetIdleTeams(now)
	index := slices.Index(l.names, name)
	if index < 0 {
		index, l.names = len(l.names), append(l.names, name)
	}
	for _, team := range [...]string{team, AllTeams} {
		h := l.teams[team]
		if h == nil {
			h = &history{}
			l.teams[team] = h
		}
		h.last = now
		for i, window := range Windows {
			number := stepAt(now, window)
			s := &h.rings[i][number%steps]
			if s.number != number {
				*s = step{number, s.counts[:0]}
			}
			s.add(counter{k, uint8(index), bin}, n)
		}
	}
}

func stepAt(t time.Time, window time.Duration) int64 { return t.UnixNano() / int64(window/steps) }

func (l *Log) forgetIdleTeams(now time.Time) {
	if now.Sub(l.swept) >= Windows[0] {
		l.swept = now
		maps.DeleteFunc(l.teams, func(_ string, h *history) bool { return now.Sub(h.last) > Windows[len(Windows)-1] })
	}
}
