package state

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

// Collection would delete a durable capture that the watch has missed. The stored logs hold every command.
func TestAWatchSeesEveryChangeOfTheDurableCaptures(t *testing.T) {
	seen := 0
	for _, log := range ensure.Value(filepath.Glob("testdata/*-log.jsonl")) {
		s := NewStore()
		var w CaptureWatch
		before := s.BeginWatch(&w)
		for line := range bytes.Lines(ensure.Value(os.ReadFile(log))) {
			apply(t, s, ensure.Value(Decode(line)))
			after, got, complete := s.TakeWatched(&w)
			var want []string
			for _, v := range []View{before, after} {
				for c := range v.Captures() {
					if before.HasDurable(c.ID) != after.HasDurable(c.ID) {
						want = append(want, c.ID)
					}
				}
			}
			slices.Sort(got)
			if slices.Sort(want); !complete || !slices.Equal(got, slices.Compact(want)) {
				t.Errorf("%s: the watch has %v, want %v, after %s", log, got, want, line)
			}
			before, seen = after, seen+len(got)
		}
	}
	if seen == 0 {
		t.Error("no log changes a capture")
	}
}

func TestAWatchSaysWhenItHasMissedAChange(t *testing.T) {
	s := withTemplate(t)
	var first, second CaptureWatch
	s.BeginWatch(&first)
	s.BeginWatch(&second)
	if _, _, complete := s.TakeWatched(&first); complete {
		t.Error("a watch outlived the next")
	}
	ensure.NoError(t, s.Restore(bytes.NewReader(save(s.View()))))
	apply(t, s, MarkDurable{})
	if _, _, complete := s.TakeWatched(&second); complete {
		t.Error("a watch outlived a restore")
	}
}
