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
