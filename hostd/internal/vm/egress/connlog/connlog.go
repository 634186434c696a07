// Package connlog keeps a guest's egress log: one line for each destination and outcome.
package connlog

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Log is safe for concurrent use. The zero value is empty.
type Log struct {
	mu sync.Mutex
	// lines is keyed by a line without its time and numbers.
	lines           map[hostrpc.EgressLine]*Line
	allowed, denied int
}

// Line has the numbers of one line, to which a connection adds for as long as it is open.
type Line struct {
	Sent, Received atomic.Int64

	at    time.Time
	count int64
}

// Note counts one attempt, which begins now.
func (g *Log) Note(l hostrpc.EgressLine) *Line {
	l.At, l.Count = time.Now(), 1
	return g.Add(l)
}

// Add adds l to the line of its destination and outcome. If there is no room for that, it adds it to the line of all further
// destinations.
func (g *Log) Add(l hostrpc.EgressLine) *Line {
	key := l
	key.At, key.Count, key.SentBytes, key.ReceivedBytes = time.Time{}, 0, 0, 0
	g.mu.Lock()
	defer g.mu.Unlock()
	used := &g.allowed
	if l.Denied {
		used = &g.denied
	}
	if g.lines[key] == nil && key.Protocol != "" {
		if *used++; *used > hostrpc.MaxEgressLines {
			key = hostrpc.EgressLine{Denied: l.Denied}
		}
	}
	line := g.lines[key]
	if line == nil {
		if g.lines == nil {
			g.lines = map[hostrpc.EgressLine]*Line{}
		}
		line = &Line{at: l.At}
		g.lines[key] = line
	}
	line.count += l.Count
	line.Sent.Add(l.SentBytes)
	line.Received.Add(l.ReceivedBytes)
	return line
}

// Lines returns the log, oldest line first.
func (g *Log) Lines() (all []hostrpc.EgressLine) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for l, line := range g.lines {
		l.At, l.Count, l.SentBytes, l.ReceivedBytes = line.at, line.count, line.Sent.Load(), line.Received.Load()
		all = append(all, l)
	}
	slices.SortFunc(all, func(a, b hostrpc.EgressLine) int { return a.At.Compare(b.At) })
	return all
}
