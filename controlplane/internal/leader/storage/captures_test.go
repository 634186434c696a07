package storage

import (
	"slices"
	"testing"

	"github.com/warren-vm/warren/controlplane/internal/state"
)

func TestACaptureIsLookedForOnlyAfterTwoReportsInARowLackIt(t *testing.T) {
	o, recorded := New(0), slices.Values([]state.Capture{{ID: "c"}})
	for i, report := range []struct {
		host         string
		listed, want bool
	}{
		{"a", false, false}, {"a", true, false}, {"a", false, false}, {"b", false, false}, {"a", false, true}, {"a", false, true}, {"a", true, false},
	} {
		if got := o.missingTwice(report.host, recorded, map[string]bool{"c": report.listed}); (len(got) > 0) != report.want {
			t.Errorf("after report %d, %+v, the leader looks for %v", i, report, got)
		}
	}
}
