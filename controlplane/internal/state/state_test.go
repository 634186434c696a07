package state

import (
	"bytes"
	"errors"
	"fmt"
	"iter"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

var origin = time.Date(2027, 1, 2, 3, 4, 5, 6, time.UTC)

func at(seconds int) time.Time { return origin.Add(time.Duration(seconds) * time.Second) }

func vm(id string, epoch uint64) hostrpc.VM { return hostrpc.VM{Sandbox: id, Epoch: epoch} }

func apply(t *testing.T, s *Store, commands ...Command) {
	t.Helper()
	for _, c := range commands {
		if err := s.Apply(c); err != nil {
			t.Fatalf("%T: %v", c, err)
		}
	}
}

func save(v View) []byte {
	var b bytes.Buffer
	ensure.Value(0, v.Save(&b))
	return b.Bytes()
}

// refuse checks that the command fails and changes nothing.
func refuse(t *testing.T, s *Store, c Command, want error) {
	t.Helper()
	before := save(s.View())
	if err := s.Apply(c); !errors.Is(err, want) {
		t.Errorf("%T: got %v, want %v", c, err, want)
	}
	if !bytes.Equal(save(s.View()), before) {
		t.Errorf("%T was refused and changed the state", c)
	}
}

// withTemplate returns a store in which team "a" has the template "t", built as capture "built".
func withTemplate(t *testing.T) *Store {
	s := NewStore()
	apply(t, s,
		AddTemplate{Template{ID: "t", Team: "a", Name: "web", Attempt: Build{ID: "b"}}},
		FinishBuild{TemplateID: "t", BuildID: "b", Capture: Capture{ID: "built"}, At: at(0)})
	return s
}

func sandbox(id string, phase Phase) Sandbox {
	return Sandbox{ID: id, Team: "a", Phase: phase, Run: Run{Host: "h", Epoch: 1}, Origin: Origin{TemplateID: "t", BuildID: "b"}, Capture: "built", CreatedAt: at(0)}
}

func add(sandboxes ...Sandbox) Command { return AddSandboxes{Sandboxes: sandboxes} }

func captureIDs(v View) string {
	var ids []string
	for c := range v.Captures() {
		ids = append(ids, c.ID)
	}
	return strings.Join(ids, " ")
}

func TestACaptureLastsAsLongAsSomethingRefersToIt(t *testing.T) {
	s := withTemplate(t)
	for _, step := range []struct {
		command Command
		want    string
	}{
		{add(sandbox("x", Running)), "built"},
		{AddTemplate{Template{ID: "child", Team: "a", Name: "child", Attempt: Build{ID: "cb"}}}, "built"},
		{TryBuild{TemplateID: "child", BuildID: "cb", From: "built"}, "built"},
		{DeleteTemplate{Team: "a", ID: "t"}, "built"},
		{RecordCapture{VM: vm("x", 1), Capture: Capture{ID: "c1"}, Snapshot: Snapshot{ID: "s"}}, "built c1"},
		{FinishBuild{TemplateID: "child", BuildID: "cb", Failure: "no", At: at(1)}, "c1"},
		{PauseSandbox{VM: vm("x", 1), Capture: Capture{ID: "c2"}}, "c1 c2"},
		{DeleteSnapshots{[]string{"s"}}, "c2"},
		{DeleteSandbox{"a", "x", at(2)}, ""},
	} {
		if apply(t, s, step.command); captureIDs(s.View()) != step.want {
			t.Fatalf("after %T the captures are %q, want %q", step.command, captureIDs(s.View()), step.want)
		}
	}
	refuse(t, s, add(sandbox("y", Running)), ErrCaptureGone)
}

func TestNothingRevivesADeletedSandboxOrSpeaksForAnOldRun(t *testing.T) {
	s := withTemplate(t)
	apply(t, s, add(sandbox("deleted", Running), sandbox("moved", Running)), DeleteSandbox{"a", "deleted", at(1)},
		RunSandbox{VM: vm("moved", 1), Run: Run{Epoch: 2}})
	for id, want := range map[string]error{"deleted": rpc.NotFound, "moved": ErrStale} {
		for _, c := range []Command{
			PauseSandbox{VM: vm(id, 1), Capture: Capture{ID: "c"}},
			RunSandbox{VM: vm(id, 1), Run: Run{Epoch: 3}},
			RecordCapture{VM: vm(id, 1), Capture: Capture{ID: "c"}},
			SetDeadline{VM: vm(id, 1), Deadline: at(9)},
			EndSandbox{VM: vm(id, 1)},
		} {
			refuse(t, s, c, want)
		}
		refuse(t, s, add(sandbox(id, Running)), ErrStale)
		refuse(t, s, ClaimSandbox{sandbox(id, Running)}, ErrStale)
	}
}

func TestAPoolsLimitAndBuildAreEnforcedAtTheCommit(t *testing.T) {
	s := withTemplate(t)
	refuse(t, s, add(sandbox("w", Warm)), ErrStale)
	apply(t, s, PutPool{Pool: Pool{ID: "p", Team: "a", Name: "p", TemplateID: "t", MaxSandboxes: 2}}, add(sandbox("w", Warm), sandbox("x", Running)))
	refuse(t, s, add(sandbox("y", Running), sandbox("z", Running)), rpc.Busy)
	apply(t, s, add(sandbox("y", Running)))
	refuse(t, s, ClaimSandbox{sandbox("w", Running)}, rpc.Busy)

	apply(t, s, DeleteSandbox{"a", "y", at(1)}, UpdateTemplate{Team: "a", ID: "t", Name: "web", Build: Build{ID: "b2"}},
		FinishBuild{TemplateID: "t", BuildID: "b2", Capture: Capture{ID: "rebuilt"}, At: at(2)})
	refuse(t, s, ClaimSandbox{sandbox("w", Running)}, ErrStale)
	refuse(t, s, add(sandbox("late", Warm)), ErrStale)
	refuse(t, s, FinishBuild{TemplateID: "t", BuildID: "b", Capture: Capture{ID: "late"}}, ErrBuildGone)
}

func TestTeamsDoNotSeeEachOther(t *testing.T) {
	s := withTemplate(t)
	apply(t, s, add(sandbox("x", Running)), RecordCapture{VM: vm("x", 1), Snapshot: Snapshot{ID: "s", Name: "saved"}},
		PutPolicy{Policy: Policy{ID: "r", Team: "a", Name: "rules"}}, PutPool{Pool: Pool{ID: "p", Team: "a", Name: "p", TemplateID: "t"}})
	v := s.View()
	for _, team := range []string{"", "A", "ab", "b"} {
		errs := []error{ensure.ErrorOf(v.Sandbox(team, "x"))}
		for _, ref := range []string{"t", "web", "s", "saved", "r", "rules", "p"} {
			errs = append(errs, ensure.ErrorOf(v.Templates().Find(team, ref)), ensure.ErrorOf(v.Snapshot(team, ref)), ensure.ErrorOf(v.Pools().Policy(team, ref)), ensure.ErrorOf(v.Pools().Find(team, ref)))
		}
		listed := length(v.Templates().OfTeam(team)) + length(v.Pools().OfTeam(team)) + length(v.Pools().Policies(team)) + length(v.Snapshots(team, Position{})) +
			length(v.Sandboxes(team, Position{}, true)) + length(v.Sandboxes(team, Position{}, false))
		if slices.Contains(errs, nil) || listed != 0 {
			t.Errorf("team %q finds %v and lists %d records", team, errs, listed)
		}
		refuse(t, s, DeleteSandbox{team, "x", at(1)}, rpc.NotFound)
	}
	apply(t, s, AddTemplate{Template{ID: "t2", Team: "b", Name: "web"}})
}

func length[T any](records iter.Seq[T]) int { return len(slices.Collect(records)) }

func TestRecordsOfEndedSandboxesAreBounded(t *testing.T) {
	s := withTemplate(t)
	tx := &tx{txn: s.db.Load().next()}
	for i := range MaxEnded + 2 {
		tx.endSandbox(sandbox(fmt.Sprint(i), Running), End{Cause: TimedOut, At: at(i)})
	}
	s.db.Store(tx.txn.seal())
	_, oldestKept := s.View().SandboxByID("1")
	if n := length(s.View().Sandboxes("a", Position{}, true)); n != MaxEnded || oldestKept {
		t.Errorf("%d records are kept, the oldest among them: %v", n, oldestKept)
	}
	apply(t, s, add(sandbox("x", Running)), DeleteSandbox{"a", "x", at(MaxEnded).Add(EndedKeptFor)})
	if n := length(s.View().Sandboxes("a", Position{}, true)); n != 3 {
		t.Errorf("%d records are kept a day later, want 3", n)
	}
}

func TestTimeSpentPausedDoesNotCountTowardsACheckpoint(t *testing.T) {
	s := withTemplate(t)
	sb := sandbox("x", Running)
	sb.CheckpointedAt = at(0)
	apply(t, s, add(sb), PauseSandbox{VM: vm("x", 1), Capture: Capture{ID: "c", CreatedAt: at(10)}}, RunSandbox{VM: vm("x", 1), Run: Run{Epoch: 2}, At: at(100)})
	if sb, _ = s.View().SandboxByID("x"); !sb.CheckpointedAt.Equal(at(90)) {
		t.Errorf("the interval counts from %v", sb.CheckpointedAt.Sub(origin))
	}
}

// randomCommand makes a command that is often, but not always, possible.
func randomCommand(r *rand.Rand, v View, step int) Command {
	fresh, old := fmt.Sprint(step), fmt.Sprint(max(0, step-r.IntN(30)))
	sb := sandbox(fresh, Running)
	if all := slices.Concat(slices.Collect(v.SandboxesIn(Running)), slices.Collect(v.SandboxesIn(Paused)), slices.Collect(v.SandboxesIn(Warm))); len(all) > 0 {
		sb = all[r.IntN(len(all))]
	}
	capture := Capture{ID: fresh, Holder: "h", CreatedAt: at(step)}
	t, _ := v.Templates().Find("a", "t")
	child := sandbox(fresh, []Phase{Running, Warm}[r.IntN(2)])
	child.Capture, child.BuildID, child.CreatedAt = t.Active.Captures[0], t.Active.ID, at(step/4)
	child.Machine.DiskMiB = step
	claimed, fork := sb, sb
	claimed.Phase, fork.ID, fork.Phase = Running, fresh, Running
	commands := []Command{
		add(child), add(child), ClaimSandbox{claimed},
		AddSandboxes{Sandboxes: []Sandbox{fork}, ForkOf: sb.ID}, AddForks(sb.ID, []Sandbox{fork}),
		PauseSandbox{VM: sb.VM(), Capture: capture, Dozing: r.IntN(2) == 0},
		RunSandbox{VM: sb.VM(), Run: Run{Host: "h", Epoch: uint64(step)}, Snapshot: []string{"", old}[r.IntN(2)], At: at(step)},
		RecordCapture{VM: sb.VM(), Capture: capture, Snapshot: Snapshot{ID: fresh, PolicyID: "r", CreatedAt: at(step)}, KeepLast: 2},
		RecordCapture{VM: sb.VM(), Capture: capture, Snapshot: Snapshot{ID: fresh, Name: "saved", Pending: true, CreatedAt: at(step)}},
		PublishSnapshot{old}, DeleteSnapshots{[]string{old}}, MarkDurable{[]string{old}}, LoseCapture{Capture: old, At: at(step)},
		DeleteSandbox{"a", sb.ID, at(step)}, EndSandbox{VM: sb.VM(), End: End{Cause: PlatformFault, At: at(step)}},
		UpdateTemplate{Team: "a", ID: "t", Name: "web", Build: Build{ID: fresh}},
		FinishBuild{TemplateID: "t", BuildID: t.Attempt.ID, Capture: Capture{ID: fresh}, At: at(step)},
		AddSizedCapture{sized(fresh, t.Active.Captures[0], "a", step, step/8)}, TouchSizedCaptures{[]string{old}, int64(step)}, EvictSizedCaptures{[]string{old}},
	}
	return commands[r.IntN(len(commands))]
}

func checkInvariants(v View) error {
	used, counts := map[string]bool{}, map[string]int{}
	for t := range templates.under(v.txn, byID, "") {
		for _, id := range t.captures() {
			used[id] = true
		}
	}
	for l := range v.Images().Layers() {
		used[l.Capture] = true
	}
	for img := range v.Images().ByUse() {
		for _, k := range img.counterKeys() {
			counts[k]++
		}
		for c := range captures.where(v.txn, byContent, img.Content) {
			used[c.ID] = true
		}
	}
	for c := range v.SizedByUse() {
		if !used[c.SizeOf] {
			return fmt.Errorf("the sized capture %s has outlived its source", c.ID)
		}
		used[c.ID] = true
	}
	for c := range v.Templates().CachedByExpiry() {
		used[c.Capture] = true
	}
	for s := range v.Hosts().AllStranded() {
		if s.Base != "" {
			used[s.Base] = true
		}
	}
	var parents []string
	checkpointed := 0
	for s := range snapshots.under(v.txn, byID, "") {
		used[s.Capture], parents = true, append(parents, s.Parent)
	}
	for sb := range sandboxes.under(v.txn, byID, "") {
		if counts[sb.counterKey()]++; sb.Phase != Ended {
			used[sb.Capture], parents = true, append(parents, sb.Snapshot)
		}
		if sb.Phase == Running && sb.Machine.DiskMiB > 0 {
			counts[runningDiskCounter(sb.Team)] += sb.Machine.DiskMiB
		}
		if c, ok := v.oldestCheckpointOf(sb.ID); ok {
			if checkpointed++; !oldestCheckpoints.has(v.txn, byID, c.key) {
				return fmt.Errorf("the oldest checkpoint of %s is not noted", sb.ID)
			}
		}
		if sb.Fallback != "" {
			used[sb.Fallback] = true
		}
	}
	if want := strings.Join(slices.Sorted(maps.Keys(used)), " "); captureIDs(v) != want {
		return fmt.Errorf("the captures are %q, and those in use %q", captureIDs(v), want)
	}
	if noted := length(oldestCheckpoints.under(v.txn, byID, "")); noted != checkpointed {
		return fmt.Errorf("%d sandboxes have checkpoints, and %d are noted", checkpointed, noted)
	}
	for d := range dockerImages.under(v.txn, byID, "") {
		counts[dockerBytesCounter(d.Team)] += d.storedBytes()
	}
	for _, id := range parents {
		if id != "" && !snapshots.has(v.txn, byID, id) {
			return fmt.Errorf("the ancestor %s is gone", id)
		}
	}
	for r := range auditRuns.under(v.txn, byID, "") {
		counts[r.stream()] += len(r.Entries)
		counts[auditedCounter] += len(r.Entries)
		counts[auditSeqCounter] = max(counts[auditSeqCounter], int(r.Entries[len(r.Entries)-1].Seq))
	}
	want := v.Teams().countUsage()
	for u := range usages.under(v.txn, byID, "") {
		want[u.team] = want[u.team].Plus(-1, u.Usage)
	}
	for team, off := range want {
		if off != (Usage{}) {
			return fmt.Errorf("the usage of team %q is off by %+v", team, off)
		}
	}
	for _, c := range slices.AppendSeq(slices.Collect(counters.under(v.txn, byID, "")), imageCounters.under(v.txn, byID, "")) {
		if counts[c.key] -= c.n; counts[c.key] == 0 {
			delete(counts, c.key)
		}
	}
	if len(counts) > 0 {
		return fmt.Errorf("counters are off by %v", counts)
	}
	return nil
}

// One replica applies commands directly. The other reads them from their log entries, and is now
// and then rebuilt from its own snapshot.
func TestReplicasAgreeAndKeepTheInvariants(t *testing.T) {
	for seed := range uint64(3) {
		r, direct, replica := rand.New(rand.NewPCG(seed, 0)), withTemplate(t), withTemplate(t)
		for _, s := range []*Store{direct, replica} {
			apply(t, s, PutPool{Pool: Pool{ID: "p", Team: "a", Name: "p", TemplateID: "t", MaxSandboxes: 8}},
				PutTeam{Team: Team{Name: "a", Quota: Usage{Snapshots: 12}}})
		}
		for step := range 400 {
			c := randomCommand(r, direct.View(), step)
			if got, want := fmt.Sprint(replica.Apply(ensure.Value(Decode(ensure.Value(Encode(c)))))), fmt.Sprint(direct.Apply(c)); got != want {
				t.Fatalf("seed %d, step %d, %T: the results are %s and %s", seed, step, c, got, want)
			}
			if step%50 == 0 {
				ensure.NoError(t, replica.Restore(bytes.NewReader(save(replica.View()))))
			}
			if err := checkInvariants(replica.View()); err != nil {
				t.Fatalf("seed %d, step %d, %T: %v", seed, step, c, err)
			}
		}
		v := direct.View()
		if !bytes.Equal(save(v), save(replica.View())) {
			t.Fatalf("seed %d: the replicas differ", seed)
		}

		// A listing goes on from any position, in both directions, also among equal times.
		all := slices.Collect(v.Sandboxes("a", Position{}, true))
		for i, sb := range all {
			after := Position{sb.CreatedAt, sb.ID}
			if later, earlier := length(v.Sandboxes("a", after, true)), length(v.Sandboxes("a", after, false)); earlier != i || later != len(all)-i-1 {
				t.Fatalf("seed %d: number %d of %d has %d before it and %d after", seed, i, len(all), earlier, later)
			}
		}
	}
}
