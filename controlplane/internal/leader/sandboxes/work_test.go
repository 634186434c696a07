package sandboxes

import (
	"fmt"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/leader/vms"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/testkit/ensure"
)

// These tests count the records that some work reads, in a state with many sandboxes.
const many, few = 300, 20

var began = time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)

// localLog is a log without Raft.
type localLog struct{ *state.Store }

func (localLog) Barrier() error { return nil }

func running(i int) state.Sandbox {
	id := fmt.Sprint("s", i)
	return state.Sandbox{
		ID: id, Team: "a", Phase: state.Running, Origin: state.Origin{TemplateID: "t"}, Capture: "built",
		Settings: state.Settings{Metadata: map[string]string{"name": id}},
	}
}

// withMany returns an owner with a pool of many sandboxes. Sandbox i took checkpoints i and i+1 seconds after began.
func withMany(t *testing.T) *Owner {
	store := state.NewStore()
	ensure.NoError(t,
		store.Apply(state.AddTemplate{Template: state.Template{ID: "t", Team: "a", Name: "web", Attempt: state.Build{ID: "b"}}}),
		store.Apply(state.FinishBuild{TemplateID: "t", BuildID: "b", Capture: state.Capture{ID: "built"}, At: began}),
		store.Apply(state.PutPolicy{Policy: state.Policy{ID: "r", Team: "a", Name: "rules", Interval: "2h", MaxAge: "1h", KeepLast: 2}}),
		store.Apply(state.PutPool{Pool: state.Pool{ID: "p", Team: "a", Name: "p", TemplateID: "t", PolicyID: "r"}}))
	for i := range many {
		sb := running(i)
		ensure.NoError(t, store.Apply(state.AddSandboxes{Sandboxes: []state.Sandbox{sb}}))
		for n := range 2 {
			s := state.Snapshot{ID: fmt.Sprint(sb.ID, "-", n), PolicyID: "r", CreatedAt: began.Add(time.Duration(i+n) * time.Second)}
			ensure.NoError(t, store.Apply(state.RecordCapture{VM: sb.VM(), Snapshot: s}))
		}
	}
	o, v := New(), vms.New(store.View())
	o.term = new(term.New(t.Context(), 1, term.Config{Store: store, Log: localLog{store}, Logger: slog.New(slog.DiscardHandler)}))
	o.vms = &v
	v.Bind(o.term)
	return &o
}

func TestPoliciesReadOnlyTheSandboxesThatAreDue(t *testing.T) {
	o := withMany(t)
	look := func(after time.Duration) (next time.Time, reads int) {
		reads = o.term.Store.CountReads(func() {
			next = o.applyPolicies(o.term.View(), began.Add(after))
			o.term.Jobs.Wait()
		})
		return next, reads
	}
	wantCheckpoints := func(want int) {
		t.Helper()
		if got := len(slices.Collect(o.term.View().Snapshots("a", state.Position{}))); got != want {
			t.Fatalf("there are %d checkpoints, want %d", got, want)
		}
	}
	// The first look counts all checkpoints. It need not count again because one was too old.
	look(time.Hour)
	wantCheckpoints(2*many - 1)
	if next, reads := look(time.Hour); reads > few || !next.Equal(began.Add(time.Hour+time.Second)) {
		t.Errorf("with nothing due, a look read %d records and wants the next after %v", reads, next.Sub(began))
	}
	if _, reads := look(time.Hour + time.Second); reads > many/2 {
		t.Errorf("the pruning of two checkpoints read %d records", reads)
	}
	wantCheckpoints(2*many - 3)

	ensure.NoError(t, o.term.Log.Apply(state.PutPolicy{Policy: state.Policy{ID: "r", Team: "a", Name: "rules", Interval: "2h", KeepLast: 1}, Replace: true}))
	look(time.Hour)
	wantCheckpoints(many - 1)
	look(time.Hour)
	if next, reads := look(time.Hour); reads > few || !next.Equal(began.Add(2*time.Hour+time.Second)) {
		t.Errorf("after a change of the policy, a look read %d records and wants the next after %v", reads, next.Sub(began))
	}
}

func TestUniqueMetadataScansATeamOnlyNowAndThen(t *testing.T) {
	o := withMany(t)
	store := o.term.Store
	want := func(value, holder string, mostReads int) {
		t.Helper()
		var got string
		if reads := store.CountReads(func() { got = o.unique.find(store, "a", "name", value) }); got != holder || reads > mostReads {
			t.Fatalf("%q is held by %q after %d reads, want %q after at most %d", value, got, reads, holder, mostReads)
		}
	}
	add := func(sb state.Sandbox) {
		ensure.NoError(t, o.commit(state.AddSandboxes{Sandboxes: []state.Sandbox{sb}}, sb))
	}
	want("s7", "s7", many+1)
	want("s8", "s8", 1)
	want("free", "", 0)

	fork := running(many)
	fork.Metadata["name"] = "s8"
	add(fork)
	for _, id := range []string{fork.ID, "s8"} {
		want("s8", id, 2)
		ensure.NoError(t, store.Apply(state.DeleteSandbox{Team: "a", ID: id, At: began}))
	}
	want("s8", "", 2)

	for i := range minIndexLife {
		add(running(many + 1 + i))
	}
	if len(o.unique.teams) > 0 {
		t.Error("the index has outlived its bound")
	}
	want("s1000", "s1000", many+minIndexLife)
	for i := range 2 * maxUniqueKeys {
		o.unique.find(store, "a", fmt.Sprint("key", i), "")
		want("s9", "s9", 1)
	}
	if n := len(o.unique.teams["a"]); n != maxUniqueKeys {
		t.Errorf("the team has %d indexes", n)
	}
}

func TestAPoolsRulesReadNoOtherTeamsSandboxes(t *testing.T) {
	o := withMany(t)
	if reads := o.term.Store.CountReads(func() { o.vms.ApplyPoolRules("b", o.term.View()) }); reads > few {
		t.Errorf("it read %d records", reads)
	}
}
