// Package consecutive groups neighbouring numbers, so that one request can serve them all.
package consecutive

import "iter"

// Runs yields the first number and the length of each run of consecutive numbers.
func Runs(numbers []int) iter.Seq2[int, int] { return RunsUpTo(numbers, len(numbers)) }

// RunsUpTo is Runs, with those that are longer than most cut into pieces.
func RunsUpTo(numbers []int, most int) iter.Seq2[int, int] {
	return func(yield func(first, n int) bool) {
		for rest := numbers; len(rest) > 0; {
			n := 1
			for n < min(len(rest), most) && rest[n] == rest[0]+n {
				n++
			}
			if !yield(rest[0], n) {
				return
			}
			rest = rest[n:]
		}
	}
}

// Run is Count numbers from First on.
type Run struct{ First, Count int }

// End is the number after the last.
func (r Run) End() int { return r.First + r.Count }

// Append adds a run to a list, as part of the last one if it follows that directly.
func Append(runs []Run, r Run) []Run {
	if last := len(runs) - 1; last >= 0 && runs[last].End() == r.First {
		runs[last].Count += r.Count
		return runs
	}
	return append(runs, r)
}

// Total counts the numbers in all the runs.
func Total(runs []Run) (n int) {
	for _, r := range runs {
		n += r.Count
	}
	return n
}
