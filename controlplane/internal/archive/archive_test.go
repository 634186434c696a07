package archive

import (
	"context"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

// node is an archive, and the commands that it is given.
type node struct {
	*Archive
	t     testing.TB
	index uint64
}

func plenty() (int64, error) { return 1 << 40, nil }

func openNode(t testing.TB, cfg Config) *node {
	if cfg.Dir == "" {
		cfg.Dir = t.TempDir()
	}
	if cfg.Logger = slog.New(slog.DiscardHandler); cfg.free == nil {
		cfg.free = plenty
	}
	n := &node{Archive: New(cfg, state.NewStore().View()), t: t}
	ensure.NoError(t, n.Open())
	return n
}

func (n *node) apply(at time.Time, c state.Changes) {
	n.index++
	n.Append(n.index, at, n.view, c)
}

// life is a sandbox that ran without a pause, and used a tenth of a CPU.
type life struct{ state.Sandbox }

func newLife(team string, created, ended time.Time, metadata map[string]string) life {
	sb := state.Sandbox{ID: ids.New(ids.Sandbox), Team: team, CreatedAt: created, RunningSince: created, End: state.End{Cause: state.Deleted, Reason: "its owner deleted it", At: ended}}
	sb.Metadata, sb.TemplateID, sb.TemplateName, sb.Host, sb.Epoch = metadata, "tbase000000000000000", "base", "host", 1<<40
	sb.Machine = hostrpc.Machine{CPUs: 2, MemoryMiB: 512, DiskMiB: 8192}
	return life{sb}
}

func (l life) end() state.Changes {
	before, after := l.Sandbox, l.Sandbox
	before.Phase, before.End, after.Phase = state.Running, state.End{}, state.Ended
	return state.Changes{Transitions: []state.Transition{{Before: before, After: after}}}
}

func (l life) lastItem() state.Changes {
	from, to := l.CreatedAt.UnixMilli(), l.End.At.UnixMilli()
	item := hostrpc.Activity{VM: l.VM(), Final: true, Totals: hostrpc.Totals{CPUMillis: (to - from) / 10}, CPU: []hostrpc.CPUSpan{{From: from, To: to, Millis: (to - from) / 10}}}
	return state.Changes{Activity: []state.Activity{{Activity: item}}}
}

// fill ends that many sandboxes of two teams over the last hour, which began in another order, and some at once.
func (n *node) fill(count int) (lives []life) {
	random, start := rand.New(rand.NewPCG(1, 2)), time.Now().Add(-time.Hour).Truncate(time.Second).UTC()
	for i := range count {
		ended := start.Add(time.Duration(i*3500/count) * time.Second)
		l := newLife([]string{"a", "b"}[i%2], ended.Add(-time.Duration(1+random.IntN(600))*time.Second), ended,
			map[string]string{"job": fmt.Sprint(i % 7), "trial": fmt.Sprint(i)})
		if i%5 == 0 {
			l.End.Cause = state.TimedOut
		}
		n.apply(ended, l.end())
		n.apply(ended, l.lastItem())
		if lives = append(lives, l); i%100 == 0 {
			ensure.NoError(n.t, n.tidy())
		}
	}
	ensure.NoError(n.t, n.tidy(), n.tidy())
	return lives
}

// wantSearch reads a search in short pages, each by a new reader.
func (n *node) wantSearch(lives []life, hint Hint) {
	n.t.Helper()
	matches := func(team string, metadata map[string]string, cause state.Cause) bool {
		for name, value := range hint.Metadata {
			if metadata[name] != value {
				return false
			}
		}
		return team == "a" && (hint.Cause == "" || hint.Cause == cause)
	}
	var got, want []state.Position
	for _, l := range lives {
		if matches(l.Team, l.Metadata, l.End.Cause) {
			want = append(want, state.Position{CreatedAt: l.CreatedAt, ID: l.ID})
		}
	}
	slices.SortFunc(want, newestFirst)
	hint.Ended = true
	for after, more := (state.Position{}), true; more; {
		r, size := n.Read(), 0
		more = false
		for s := range r.Sandboxes("a", after, hint) {
			if after = s.Position(); s.Team != "a" || matches(s.Team, s.Metadata, s.End.Cause) {
				got = append(got, after)
			}
			if size++; size == 201 {
				more = true
				break
			}
		}
		ensure.NoError(n.t, r.Err())
	}
	if len(want) == 0 || !slices.EqualFunc(got, want, func(a, b state.Position) bool { return a.ID == b.ID }) {
		n.t.Errorf("%+v finds %d sandboxes, want %d in their order", hint, len(got), len(want))
	}
}

func (n *node) wantWhole(lives []life) {
	n.t.Helper()
	for _, hint := range []Hint{{}, {Cause: state.TimedOut}, {Metadata: map[string]string{"job": "3"}, Cause: state.Deleted}, {Metadata: map[string]string{"job": "2", "trial": "2"}}} {
		n.wantSearch(lives, hint)
	}
	r := n.Read()
	for _, l := range []life{lives[0], lives[len(lives)/2], lives[len(lives)-1]} {
		s, found := r.FindSandbox(l.ID)
		if u, ran := r.Use(s), l.End.At.Sub(l.CreatedAt); !found || u.Running != ran || u.CPUMillis != ran.Milliseconds()/10 || len(r.Lacks(s, u)) > 0 {
			n.t.Errorf("a sandbox that ran for %v: found %v, with %+v and without %q", ran, found, u, r.Lacks(s, u))
		}
	}
}

func TestSearchesFindEachRecordOnceAcrossSegmentsAndRestarts(t *testing.T) {
	n := openNode(t, Config{MaxBytes: 1 << 20})
	lives := n.fill(1500)
	if len(n.closed) < 3 {
		t.Fatalf("there are only %d segments", len(n.closed))
	}
	n.wantWhole(lives)

	// Raft applies its log again after a restart, and a crash has torn the last block.
	n.Sync(n.index)
	last := newLife("a", time.Now().Add(-time.Minute).Truncate(time.Second), time.Now().Truncate(time.Second), nil)
	n.apply(last.End.At, last.end())
	n.Sync(n.index)
	n.apply(last.End.At, last.lastItem())
	n.Sync(n.index)
	ensure.NoError(t, os.Truncate(n.active.path+logSuffix, n.active.LogBytes-3), os.Remove(n.closed[1].path+indexSuffix))
	again := openNode(t, n.cfg)
	again.index = n.index - 2
	again.Skip(again.index, again.view)
	again.apply(last.End.At, last.end())
	again.apply(last.End.At, last.lastItem())
	again.wantWhole(append(lives, last))
	again.wantUsage(append(lives, last), UsageQuery{Since: time.Now().Add(-2 * time.Hour), Until: time.Now()})
}

func (n *node) wantUsage(lives []life, q UsageQuery) {
	n.t.Helper()
	want := map[string]float64{}
	for _, l := range lives {
		name := l.Team
		if q.ByMetadata != "" {
			name = l.Metadata[q.ByMetadata]
		}
		if inside := min(seconds(l.End.At), seconds(q.Until)) - max(seconds(l.CreatedAt), seconds(q.Since)); inside > 0 && (q.Team == "" || q.Team == l.Team) {
			want[name] += inside
		}
	}
	got, missing, err := n.Usage(context.Background(), q)
	if ensure.NoError(n.t, err); len(got) != len(want) || len(missing) > 0 {
		n.t.Fatalf("%+v gives %d groups, want %d; it misses %q", q, len(got), len(want), missing)
	}
	for name, ran := range want {
		if u := got[name]; math.Abs(u.SandboxSeconds-ran) > 0.01 || math.Abs(u.CPUSeconds-ran/10) > 0.01 || math.Abs(u.MemoryMBSeconds/512-ran) > 0.01 {
			n.t.Errorf("%+v gives %+v for %q, which ran for %v s", q, *u, name, ran)
		}
	}
}

func TestUsageCountsOnlyWhatIsInsideTheWindow(t *testing.T) {
	n := openNode(t, Config{MaxBytes: 2 << 20})
	lives := n.fill(2000)
	if sum := readSummary(n.closed[0].status()); len(sum.Groups) == 0 || !slices.Equal(sum.Omitted, []string{"trial"}) {
		t.Fatalf("the first summary has %d groups, and omits %q", len(sum.Groups), sum.Omitted)
	}
	now := time.Now()
	for _, window := range [][2]time.Duration{{2 * time.Hour, 0}, {1777 * time.Second, 0}, {2500 * time.Second, 2473 * time.Second}} {
		for _, q := range []UsageQuery{{}, {Team: "b", ByMetadata: "job"}, {ByMetadata: "trial"}, {Team: "a", ByMetadata: "unknown"}} {
			q.Since, q.Until = now.Add(-window[0]), now.Add(-window[1])
			n.wantUsage(lives, q)
		}
	}
}

func TestANodeCopiesWhatASnapshotHasSkipped(t *testing.T) {
	old := openNode(t, Config{MaxBytes: 1 << 20})
	lives := old.fill(900)
	late := openNode(t, Config{})
	late.apply(lives[0].End.At, lives[0].end())
	late.Skip(old.index-1, late.view)
	late.index = old.index - 1
	late.apply(time.Now(), lives[len(lives)-1].lastItem())
	ensure.Error(t, late.Read().NotFound("sandbox", lives[5].ID), rpc.Unavailable, "still being copied")

	<-late.gapOpened
	down := func(context.Context, Request) (Piece, error) { return Piece{}, rpc.Unavailable }
	ensure.Error(t, late.copyGaps(t.Context(), []Peer{down}), rpc.Unavailable, "")
	ensure.Error(t, late.Read().NotFound("sandbox", lives[5].ID), rpc.NotFound, "no records of what happened between")

	ensure.NoError(t, late.copyGaps(t.Context(), []Peer{down, openNode(t, Config{}).Export, old.Export}))
	late.wantWhole(lives)
	late.Sync(late.index)
	late = openNode(t, late.cfg)
	late.wantWhole(lives)
	late.wantUsage(lives, UsageQuery{Since: time.Now().Add(-2 * time.Hour), Until: time.Now()})
}

func (n *node) bytesOnDisk() (total int64) {
	for _, f := range ensure.Value(os.ReadDir(n.cfg.Dir)) {
		total += ensure.Value(f.Info()).Size()
	}
	return total
}

func (n *node) wantMissing(text string) {
	n.t.Helper()
	_, ofUsage, err := n.Usage(context.Background(), UsageQuery{Since: time.Now().Add(-2 * time.Hour), Until: time.Now()})
	for _, missing := range [][]string{n.Read().Missing(time.Time{}), ofUsage} {
		if err != nil || !strings.Contains(strings.Join(missing, " "), text) {
			n.t.Errorf("an answer misses %q, want %q; the error is %v", missing, text, err)
		}
	}
}

func TestTheArchiveKeepsWithinItsBoundsAndSaysWhatItDropped(t *testing.T) {
	const most = 256 << 10
	free := int64(1 << 40)
	n := openNode(t, Config{MaxBytes: most, free: func() (int64, error) { return free, nil }})
	lives := n.fill(2000)
	_, hasOldest := n.Read().FindSandbox(lives[0].ID)
	if _, hasNewest := n.Read().FindSandbox(lives[len(lives)-1].ID); hasOldest || !hasNewest || n.bytesOnDisk() > most || n.bytesOnDisk() < most/2 {
		t.Errorf("it takes %d bytes; it has the oldest: %v, and the newest: %v", n.bytesOnDisk(), hasOldest, hasNewest)
	}
	if missing := n.Read().Missing(time.Time{}); len(missing) != 1 || !strings.Contains(missing[0], "before") {
		t.Errorf("a search misses %q", missing)
	}

	// The bound holds even if nothing tidies.
	for _, l := range lives {
		n.apply(time.Now(), l.end())
	}
	if n.bytesOnDisk() > most {
		t.Errorf("without tidying it takes %d bytes", n.bytesOnDisk())
	}

	free = reservedBytes - most
	ensure.NoError(t, n.tidy())
	n.fill(300)
	if n.Sync(n.index); n.bytesOnDisk() > 0 {
		t.Errorf("on a disk that is short of room it takes %d bytes", n.bytesOnDisk())
	}
	n.wantMissing("before")
}

func TestRecordsExpire(t *testing.T) {
	n := openNode(t, Config{Keep: 30 * time.Minute})
	lives := n.fill(400)
	r := n.Read()
	for _, l := range lives {
		if age := time.Since(l.End.At); (age - 30*time.Minute).Abs() > time.Minute {
			if _, found := r.FindSandbox(l.ID); found != (age < 30*time.Minute) {
				t.Fatalf("a sandbox that ended %v ago is found: %v", age, found)
			}
		}
	}
	if r.segments[0].After == 0 || len(r.Missing(time.Time{})) > 0 {
		t.Errorf("the first segment follows command %d, and a search misses %q", r.segments[0].After, r.Missing(time.Time{}))
	}
}

func TestAFailedWriteLeavesAGapAndADamagedFileAnError(t *testing.T) {
	n := openNode(t, Config{MaxBytes: 1 << 20})
	first := n.fill(400)
	n.Sync(n.index)
	away := filepath.Join(t.TempDir(), "away")
	ensure.NoError(t, os.Rename(n.cfg.Dir, away))
	lost := newLife("a", time.Now(), time.Now(), nil)
	n.apply(time.Now(), lost.end())
	n.Sync(n.index)
	ensure.NoError(t, os.Rename(away, n.cfg.Dir), n.tidy())
	n.wantMissing("between")
	n.wantSearch(first, Hint{})

	log := ensure.Value(os.OpenFile(n.closed[0].path+logSuffix, os.O_WRONLY, 0))
	ensure.NoError(t, ensure.ErrorOf(log.WriteAt([]byte("rot"), 100)), log.Close())
	r := n.Read()
	_, _ = r.FindSandbox(first[0].ID)
	ensure.Error(t, r.NotFound("sandbox", first[0].ID), errDamaged, logSuffix)
}

func TestWhatAVMUsedInAPoolIsNobodys(t *testing.T) {
	n, now := openNode(t, Config{}), time.Now().Truncate(time.Second)
	l := newLife("a", now.Add(-10*time.Second), now, nil)
	warm := hostrpc.CPUSpan{From: now.Add(-time.Hour).UnixMilli(), To: now.Add(-time.Minute).UnixMilli(), Millis: 30_000}
	n.apply(now.Add(-time.Minute), state.Changes{Activity: []state.Activity{{Activity: hostrpc.Activity{VM: l.VM(), Totals: hostrpc.Totals{CPUMillis: 30_000}, CPU: []hostrpc.CPUSpan{warm}}}}})
	n.apply(now, l.end())
	s, _ := n.Read().FindSandbox(l.ID)
	if r := n.Read(); !strings.Contains(fmt.Sprint(r.Lacks(s, r.Use(s))), "not reported") {
		t.Errorf("before its last item, the record lacks %q", r.Lacks(s, r.Use(s)))
	}
	last := l.lastItem()
	last.Activity[0].Totals.CPUMillis += 30_000
	n.apply(now, last)
	if u := n.Read().Use(s); u.CPUMillis != 1000 {
		t.Errorf("the record has %d ms of CPU time, want 1000", u.CPUMillis)
	}
	n.wantUsage([]life{l}, UsageQuery{Since: now.Add(-2 * time.Hour), Until: now})
}

// BenchmarkRecord is all of a node's work for the record of one sandbox that ends, at 5,000 a second. It then
// times one of each kind of query.
func BenchmarkRecord(b *testing.B) {
	n, at, i := openNode(b, Config{}), time.Now().Add(-time.Hour), 0
	var first life
	for ; b.Loop(); i++ {
		at = at.Add(time.Second / 5000)
		l := newLife("a", at.Add(-time.Duration(i%80_000)*time.Millisecond-time.Second), at, map[string]string{"job": fmt.Sprint(i / 1000 % 50), "trial": fmt.Sprint(i)})
		n.apply(at, l.end())
		if n.apply(at, l.lastItem()); i%5000 == 0 {
			ensure.NoError(b, n.tidy())
		}
		if i == 0 {
			first = l
		}
	}
	b.ReportMetric(float64(n.Stats().Bytes)/float64(i), "disk-B/op")
	timed := func(name string, f func()) {
		began := time.Now()
		f()
		b.ReportMetric(float64(time.Since(began).Microseconds())/1e3, name+"-ms")
	}
	timed("get", func() { n.Read().FindSandbox(first.ID) })
	timed("search", func() {
		r, found := n.Read(), 0
		for s := range r.Sandboxes("a", state.Position{}, Hint{Ended: true, Metadata: map[string]string{"job": "0"}}) {
			if r.Use(s); found == 100 {
				break
			}
			found++
		}
	})
	timed("usage", func() {
		_, _, err := n.Usage(b.Context(), UsageQuery{Since: at.Add(-24 * time.Hour), Until: time.Now(), ByMetadata: "job"})
		ensure.NoError(b, err)
	})
}
