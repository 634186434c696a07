package archive

import (
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func TestAPageOfALongHistoryHoldsLittleMoreThanItShows(t *testing.T) {
	const reports, perReport = 100, 20
	n, now := openNode(t, Config{}), time.Now()
	l := newLife("a", now.Add(-time.Hour), now, nil)
	for i := range int64(reports) {
		item := hostrpc.Activity{VM: l.VM(), Events: make([]hostrpc.Event, perReport), Egress: []hostrpc.EgressLine{{Name: "example.com", Count: i + 1}}}
		n.apply(now, state.Changes{Activity: []state.Activity{{Activity: item}}})
	}
	for _, backward := range []bool{false, true} {
		// Going backward reads everything only if few events are wanted.
		_, items := n.Read().History(ofSandbox(l.Sandbox), backward, 1, func(hostrpc.Event) bool { return !backward })
		room := 0
		var lines []hostrpc.EgressLine
		for _, item := range items {
			room, lines = room+cap(item.Events)+cap(item.Egress), append(lines, item.Egress...)
		}
		if room > 2*perReport || len(lines) != 1 || lines[0].Count != reports {
			t.Errorf("backward %v: the page has room for %d events and lines, and has %d lines that begin with %+v", backward, room, len(lines), lines[:min(1, len(lines))])
		}
	}
}
