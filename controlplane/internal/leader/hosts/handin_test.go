package hosts

import (
	"log/slog"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/testkit/ensure"
)

// unreplicated is a Log of one replica.
type unreplicated struct{ *state.Store }

func (unreplicated) Barrier() error { return nil }

func TestWhatIsKeptExpiresInItsTurn(t *testing.T) {
	store, file := state.NewStore(), ensure.Value(os.Open("../../state/testdata/v2-loss-snapshot.jsonl"))
	defer file.Close()
	ensure.NoError(t, store.Restore(file))
	ensure.NoError(t, store.Apply(state.DeleteTemplate{Team: "a", ID: "t"}))
	o := Owner{term: new(term.New(t.Context(), 1, term.Config{Store: store, Log: unreplicated{store}, Logger: slog.New(slog.DiscardHandler)}))}
	expire := func(at time.Time, snapshots, stranded, captures int) time.Time {
		t.Helper()
		next := o.expireKept(store.View(), at)
		o.term.Jobs.Wait()
		view := store.View()
		got := []int{len(slices.Collect(view.ExpiringSnapshots())), len(slices.Collect(view.Hosts().AllStranded())), len(slices.Collect(view.Captures()))}
		if want := []int{snapshots, stranded, captures}; !slices.Equal(got, want) {
			t.Errorf("at %v there are %v snapshots, stranded states and captures, want %v", at, got, want)
		}
		return next
	}
	bound := func() bool { return len(store.View().Pools().RulesOf("a", state.Lineage{{Template: "t"}})) > 0 }
	last := expire(expire(time.Time{}, 2, 1, 2), 1, 0, 1)
	if !bound() {
		t.Error("a deleted pool's rules were dropped while a snapshot has its state")
	}
	expire(last, 0, 0, 0)
	if expire(last, 0, 0, 0); bound() {
		t.Error("a deleted pool's rules outlast all that they bound")
	}
}
