package usage

import (
	"math"
	"slices"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	// maxSpans bounds the spans of one item.
	maxSpans = 8
	// freeMillis is the CPU time that joining two spans may always move in time. It is two ticks of the kernel's count.
	freeMillis = 20
)

// appendSpan adds a later span. It then joins neighbours, first those whose joining moves the least CPU time, so
// that up to most spans keep the moments at which the load changed.
func appendSpan(spans []hostrpc.CPUSpan, s hostrpc.CPUSpan, most int) []hostrpc.CPUSpan {
	spans = append(spans, s)
	best, least := 0, math.Inf(1)
	for i := range len(spans) - 1 {
		if moved := movedByJoining(spans[i], spans[i+1]); moved < least {
			best, least = i, moved
		}
	}
	if least > freeMillis && len(spans) <= most {
		return spans
	}
	spans[best].To, spans[best].Millis = spans[best+1].To, spans[best].Millis+spans[best+1].Millis
	return slices.Delete(spans, best+1, best+2)
}

// movedByJoining returns the most CPU time that would be on the wrong side of any instant.
func movedByJoining(a, b hostrpc.CPUSpan) float64 {
	rate := float64(a.Millis+b.Millis) / float64(b.To-a.From)
	return max(math.Abs(float64(a.Millis)-rate*float64(a.To-a.From)), math.Abs(float64(b.Millis)-rate*float64(b.To-b.From)))
}
