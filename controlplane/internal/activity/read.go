package activity

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
)

// Read returns a team's activity in one of Windows. It leaves out the usage.
func (l *Log) Read(team string, window time.Duration) client.Activity {
	recent, names := l.copySteps(team, window)
	a := client.Activity{CountedSince: l.since.UTC(), StepSeconds: int(window / steps / time.Second)}
	total := step{number: recent[0].number}
	for _, s := range recent {
		for _, c := range s.counts {
			total.add(c.counter, c.n)
		}
		a.Steps = append(a.Steps, s.summarize(window, names))
	}
	a.Total = total.summarize(window, names)
	return a
}

// copySteps returns at least the present step.
func (l *Log) copySteps(team string, window time.Duration) (recent []step, names []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	ring, last := slices.Index(Windows[:], window), stepAt(l.now(), window)
	for number := min(last, max(last-steps+1, stepAt(l.since, window))); number <= last; number++ {
		s := step{number: number}
		if h := l.teams[team]; h != nil && h.rings[ring][number%steps].number == number {
			s.counts = slices.Clone(h.rings[ring][number%steps].counts)
		}
		recent = append(recent, s)
	}
	return recent, l.names
}

func (s step) summarize(window time.Duration, names []string) client.ActivityStep {
	sum := client.ActivityStep{At: time.Unix(0, s.number*int64(window/steps)).UTC(), Latencies: map[string]client.Latency{}, Failures: map[string]int{}}
	bins := map[string][]count{}
	for _, c := range s.counts {
		switch name := names[c.name]; c.kind {
		case start:
			sum.Starts += int(c.n)
		case failure:
			sum.Failures[name] += int(c.n)
		case latency:
			bins[name] = append(bins[name], c)
		}
	}
	for operation, counts := range bins {
		slices.SortFunc(counts, func(a, b count) int { return cmp.Compare(a.bin, b.bin) })
		calls := 0
		for _, c := range counts {
			calls += int(c.n)
		}
		sum.Latencies[operation] = client.Latency{Count: calls, P50MS: percentileMS(counts, calls, 50), P99MS: percentileMS(counts, calls, 99)}
	}
	return sum
}

// percentileMS returns the middle of the bin that holds the percentile. The counts are in the order of their bins.
func percentileMS(counts []count, calls, percent int) float64 {
	var bin uint8
	for seen := 0; seen*100 < calls*percent; counts = counts[1:] {
		bin, seen = counts[0].bin, seen+int(counts[0].n)
	}
	return math.Round(math.Exp2((float64(bin)+0.5)/binsPerDoubling)) / 1000
}
