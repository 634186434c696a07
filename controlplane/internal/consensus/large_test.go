package consensus

import (
	"context"
	"log/slog"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

type smallRounds struct{ Archive }

func (smallRounds) LogBytes() int64 { return 256 << 10 }

func TestLargeEntriesDoNotPileUpInTheLog(t *testing.T) {
	const entries, perRound = 40, 4
	dir := t.TempDir()
	n := ensure.Value(Open(dir, state.NewStore(), smallRounds{newArchive(t)}, NewStream("127.0.0.1:1001"), slog.New(slog.DiscardHandler)))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	ready, done := make(chan struct{}), make(chan error)
	go func() { done <- n.Lead(ctx, func(context.Context, uint64) error { close(ready); return nil }) }()
	<-ready
	ensure.NoError(t, n.Apply(addHost("h")))
	held := func() uint64 { return ensure.Value(n.log.LastIndex()) - ensure.Value(n.log.FirstIndex()) + 1 }
	for seq := range uint64(entries) {
		item := hostrpc.Activity{Seq: seq + 1, Events: []hostrpc.Event{{Command: strings.Repeat("x", 64<<10)}}}
		ensure.NoError(t, n.Apply(state.RecordActivity{Host: "h", Items: []state.Activity{{Activity: item}}}))
		ensure.Eventually(t, "the round is counted", func() bool { return n.fsm.large.bytes.Load() < 256<<10 })
	}
	ensure.Eventually(t, "the log holds at most two rounds", func() bool { return held() <= 2*perRound+1 })
	cancel()
	if ensure.NoError(t, <-done); held() < perRound {
		t.Errorf("only %d entries are left for a follower that is behind", held())
	}
	ensure.NoError(t, n.Close(), leadOnce(t, dir, 1001, func(_ *Node, view state.View, _ uint64) {
		if h, _ := view.Hosts().Get("h"); h.ActivitySeq != entries {
			t.Errorf("after a restart the host is %+v", h)
		}
	}))
}
