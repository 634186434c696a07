package records

import (
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func TestAnIdleHostsReplyIsCommittedAtFirstAndThenHourly(t *testing.T) {
	now := time.Now()
	for committed, want := range map[time.Time]bool{{}: true, now.Add(-61 * time.Minute): true, now.Add(-59 * time.Minute): false} {
		h := state.Host{Standing: state.InService, ToldUntil: committed}
		if got := worthCommitting(h, hostrpc.ActivityReply{Idle: true}, now); got != want {
			t.Errorf("with a record of %v, committing is %t", committed, got)
		}
	}
}
