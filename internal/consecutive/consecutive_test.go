package consecutive

import (
	"maps"
	"testing"
)

func TestRuns(t *testing.T) {
	numbers := []int{0, 1, 2, 3, 4, 6, 8, 9}
	if got, want := maps.Collect(Runs(numbers)), map[int]int{0: 5, 6: 1, 8: 2}; !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if got, want := maps.Collect(RunsUpTo(numbers, 2)), map[int]int{0: 2, 2: 2, 4: 1, 6: 1, 8: 2}; !maps.Equal(got, want) {
		t.Errorf("with a limit got %v, want %v", got, want)
	}
	if got := maps.Collect(Runs(nil)); len(got) > 0 {
		t.Errorf("nothing has the runs %v", got)
	}
}
