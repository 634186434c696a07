// Package trace divides the time of a request into phases, across Warren's processes.
//
// A trace is a lap timer in a context: each Mark ends a phase that began at the mark before it. A
// server returns its phases in the Server-Timing header, and its caller takes them out of its own
// current lap. So phases never overlap, and their sum is the time of the request.
//
// Every function does nothing for a context without a trace.
package trace

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

const header = "Server-Timing"

// Names become labels of metrics, so what another process can add is bounded.
const (
	maxPhases    = 48
	maxNameBytes = 32
)

// Phase is the sum of the laps that had one name.
type Phase struct {
	Name    string
	Elapsed time.Duration
}

type trace struct {
	mu        sync.Mutex
	operation string
	lap       time.Time // when the current one began
	phases    []Phase
}

type key struct{}

// Start returns a context with a new trace, whose first phase begins now.
func Start(ctx context.Context) context.Context {
	return context.WithValue(ctx, key{}, &trace{lap: time.Now()})
}

// Carry returns ctx with the trace that from has.
func Carry(ctx, from context.Context) context.Context {
	return context.WithValue(ctx, key{}, from.Value(key{}))
}

// Without returns a context without a trace, for work that runs beside the request's own.
func Without(ctx context.Context) context.Context { return context.WithValue(ctx, key{}, nil) }

func with(ctx context.Context, f func(*trace)) {
	if t, ok := ctx.Value(key{}).(*trace); ok {
		t.mu.Lock()
		defer t.mu.Unlock()
		f(t)
	}
}

func (t *trace) add(p Phase) {
	if i := slices.IndexFunc(t.phases, func(q Phase) bool { return q.Name == p.Name }); i >= 0 {
		t.phases[i].Elapsed += p.Elapsed
	} else if len(t.phases) < maxPhases {
		t.phases = append(t.phases, p)
	}
}

// Mark counts the time since the last mark towards the phase. A name has a-z and _.
func Mark(ctx context.Context, phase string) {
	with(ctx, func(t *trace) {
		now := time.Now()
		t.add(Phase{phase, max(0, now.Sub(t.lap))})
		t.lap = now
	})
}

// Include counts some of the time since the last mark towards the phase, and leaves the rest to the next Mark.
func Include(ctx context.Context, phase string, elapsed time.Duration) {
	with(ctx, func(t *trace) {
		t.add(Phase{phase, elapsed})
		t.lap = t.lap.Add(elapsed)
	})
}

// Name sets the name of the traced operation. A later call replaces it.
func Name(ctx context.Context, operation string) {
	with(ctx, func(t *trace) { t.operation = operation })
}

// Result returns the last name, and the phases in the order in which they first ended.
func Result(ctx context.Context) (operation string, phases []Phase) {
	with(ctx, func(t *trace) { operation, phases = t.operation, slices.Clone(t.phases) })
	return operation, phases
}

// Write puts phases in a reply's header.
func Write(h http.Header, phases []Phase) {
	var value []byte
	for _, p := range phases {
		value = append(append(append(value, ", "...), p.Name...), ";dur="...)
		value = strconv.AppendFloat(value, float64(p.Elapsed)/float64(time.Millisecond), 'f', 3, 64)
	}
	if value != nil {
		h.Set(header, string(value[len(", "):]))
	}
}

// Read returns the phases in a header, and skips what Write would not have written.
func Read(h http.Header) (phases []Phase) {
	for entry := range strings.SplitSeq(h.Get(header), ", ") {
		name, value, ok := strings.Cut(entry, ";dur=")
		if !ok || name == "" || len(name) > maxNameBytes || strings.Trim(name, "abcdefghijklmnopqrstuvwxyz_") != "" {
			continue
		}
		if elapsed, err := time.ParseDuration(value + "ms"); err == nil && elapsed >= 0 && len(phases) < maxPhases {
			phases = append(phases, Phase{name, elapsed})
		}
	}
	return phases
}

// Merge adds the phases in a reply's header. What is left of the call goes to the next Mark.
func Merge(ctx context.Context, h http.Header) {
	if _, traced := ctx.Value(key{}).(*trace); traced {
		for _, p := range Read(h) {
			Include(ctx, p.Name, p.Elapsed)
		}
	}
}
