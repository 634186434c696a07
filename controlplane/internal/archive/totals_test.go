package archive

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

// fillHours ends a sandbox every 10 s of the hours before the last, some of which ran for hours. Each one's last item
// comes after the next one's end, and so at times in the next segment.
func (n *node) fillHours(hours int) (lives []life) {
	start := time.Now().Truncate(time.Hour).Add(-time.Duration(hours) * time.Hour)
	for i := range hours * 360 {
		ended := start.Add(time.Duration(i) * 10 * time.Second)
		l := newLife([]string{"a", "b"}[i%2], ended.Add(-[]time.Duration{7 * time.Second, 3 * time.Minute, 200 * time.Minute}[i%3]), ended,
			map[string]string{"job": fmt.Sprint(i / 500)})
		if n.apply(ended, l.end()); i%50 == 0 {
			ensure.NoError(n.t, n.tidy())
		}
		if lives = append(lives, l); i > 0 {
			n.apply(ended, lives[i-1].lastItem())
		}
	}
	n.apply(time.Now(), lives[len(lives)-1].lastItem())
	ensure.NoError(n.t, n.tidy(), n.tidy())
	return lives
}

func (n *node) usageLacks(q UsageQuery) string {
	_, missing, err := n.Usage(context.Background(), q)
	ensure.NoError(n.t, err)
	return strings.Join(missing, " ")
}

func TestUsageOutlivesTheRecordsAndIsCopiedToANewNode(t *testing.T) {
	n := openNode(t, Config{MaxBytes: 256 << 10})
	lives := n.fillHours(8)
	hoursAgo := func(hours int) time.Time {
		return time.Now().Truncate(time.Hour).Add(-time.Duration(hours) * time.Hour)
	}
	wantTotals := func(n *node) {
		t.Helper()
		if _, found := n.Read().FindSandbox(lives[len(lives)/2].ID); found || len(n.Read().Missing(time.Time{})) != 1 || n.bytesOnDisk() > n.cfg.MaxBytes {
			t.Fatalf("an old record is found: %v; a search misses %q; the archive takes %d bytes", found, n.Read().Missing(time.Time{}), n.bytesOnDisk())
		}
		for _, window := range [][2]time.Time{{hoursAgo(24), time.Now()}, {hoursAgo(7), hoursAgo(6)}, {hoursAgo(10), hoursAgo(5)}} {
			n.wantUsage(lives, UsageQuery{Since: window[0], Until: window[1]})
			n.wantUsage(lives, UsageQuery{Since: window[0], Until: window[1], Team: "b", ByMetadata: "job"})
		}
	}
	wantTotals(n)
	if lacks := n.usageLacks(UsageQuery{Since: hoursAgo(7).Add(time.Minute), Until: time.Now()}); !strings.Contains(lacks, "estimate") {
		t.Errorf("a window that cuts an hour lacks %q", lacks)
	}

	// A crash comes after a segment's totals are written, and before any file is removed.
	n.Sync(n.index)
	for replaced := []totalsFile(nil); len(replaced) == 0; {
		r := n.Read()
		var err error
		if _, replaced, err = r.addToTotals(r.segments[0]); len(replaced) == 0 {
			err = n.dropOldest(r, true)
		}
		ensure.NoError(t, err)
	}
	again := openNode(t, n.cfg)
	wantTotals(again)

	late := openNode(t, Config{MaxBytes: 160 << 10})
	late.Skip(n.index, late.view)
	late.index = n.index
	late.apply(time.Now(), state.Changes{})
	<-late.gapOpened
	ensure.NoError(t, late.copyGaps(t.Context(), []Peer{again.Export}))
	wantTotals(late)

	ensure.NoError(t, os.WriteFile(again.pathOf(again.totals[0]), []byte("rot"), 0o600))
	_, _, err := again.Usage(t.Context(), UsageQuery{Since: hoursAgo(24), Until: time.Now()})
	ensure.Error(t, err, errDamaged, totalsSuffix)
}

func TestTotalsNeverTakeThePlaceOfRecordsThatAPeerMayHave(t *testing.T) {
	n, late := openNode(t, Config{MaxBytes: 256 << 10}), openNode(t, Config{})
	lives := n.fillHours(5)
	late.Skip(n.index, late.view)
	<-late.gapOpened
	down := func(context.Context, Request) (Piece, error) { return Piece{}, rpc.Unavailable }
	ensure.Error(t, late.copyGaps(t.Context(), []Peer{n.Export, down}), rpc.Unavailable, "")
	all := UsageQuery{Since: time.Now().Add(-24 * time.Hour), Until: time.Now()}
	if lacks := late.usageLacks(all); len(late.totals) > 0 || !strings.Contains(lacks, "no records of what happened before") {
		t.Errorf("it has copied %d totals, and usage lacks %q", len(late.totals), lacks)
	}
	ensure.NoError(t, late.copyGaps(t.Context(), []Peer{n.Export}))
	late.wantUsage(lives, all)
	if len(late.Read().Expired(time.Now().Add(-8*24*time.Hour))) != 1 || len(late.Read().Expired(time.Now().Add(-time.Hour))) != 0 {
		t.Error("only a search for what is older than the records should say that they have expired")
	}
}

func TestUsageSaysWhatWasLostAlsoOnceOnlyTotalsAreLeft(t *testing.T) {
	n, at := openNode(t, Config{}), time.Now().Truncate(time.Hour).Add(-5*time.Hour)
	period := func(from, to time.Duration) hostrpc.Period {
		return hostrpc.Period{From: at.Add(from).UnixMilli(), To: at.Add(to).UnixMilli()}
	}
	var l life
	for i := range 300 {
		l = newLife("a", at, at.Add(time.Minute), map[string]string{"trial": fmt.Sprint(i)})
		n.apply(l.End.At, l.end())
	}
	// One item is of a VM that ended unseen, one of a warm VM, and one of a removed host.
	n.apply(at.Add(4*time.Hour), state.Changes{Activity: []state.Activity{
		{Activity: hostrpc.Activity{VM: l.VM(), Untold: period(0, 4*time.Hour)}},
		{Activity: hostrpc.Activity{VM: hostrpc.VM{Sandbox: "warm"}, Untold: period(0, 4*time.Hour)}},
		{Activity: hostrpc.Activity{Untold: period(150*time.Minute, 151*time.Minute)}},
	}})
	check := func(stage string) {
		for _, tc := range []struct {
			team string
			hour int
			lost bool
		}{{"a", 0, true}, {"", 0, true}, {"b", 0, false}, {"a", 1, false}, {"b", 2, true}, {"", 3, false}} {
			since := at.Add(time.Duration(tc.hour) * time.Hour)
			lacks := n.usageLacks(UsageQuery{Team: tc.team, Since: since, Until: since.Add(time.Hour)})
			if strings.Contains(lacks, "may be lost") != tc.lost {
				t.Errorf("from %s, %+v lacks %q", stage, tc, lacks)
			}
		}
	}
	check("the open segment")
	n.cfg.Keep = 10 * time.Hour
	ensure.NoError(t, n.tidy())
	check("a summary")
	n.cfg.Keep = time.Minute
	ensure.NoError(t, n.tidy())
	check("totals")
	lacks := n.usageLacks(UsageQuery{ByMetadata: "trial", Since: at, Until: time.Now()})
	if logs := ensure.Value(filepath.Glob(filepath.Join(n.cfg.Dir, "*"+logSuffix))); len(logs) > 0 || !strings.Contains(lacks, "too many values") {
		t.Errorf("%q are left, and usage by a key with many values lacks %q", logs, lacks)
	}

	// A host returns with the CPU time of a sandbox whose record has gone.
	n.apply(time.Now(), newLife("a", at.Add(time.Hour), at.Add(61*time.Minute), nil).lastItem())
	if lacks := n.usageLacks(UsageQuery{Since: at.Add(time.Hour), Until: at.Add(2 * time.Hour)}); !strings.Contains(lacks, "may be lost") {
		t.Errorf("without the owner of some CPU time, usage lacks %q", lacks)
	}
}

func TestTotalsAreCopiedWholeFromPeersThatDivideThemDifferently(t *testing.T) {
	at := time.Now().Truncate(time.Hour).Add(-time.Hour)
	var lives []life
	for i := range 12 {
		lives = append(lives, newLife("a", at, at.Add(time.Duration(i+1)*time.Minute), nil))
	}
	// peer has a segment for each few sandboxes. It keeps a file of totals in place of each of the first ones.
	peer := func(few, dropped int) *node {
		n := openNode(t, Config{})
		for i, l := range lives {
			n.apply(l.End.At, l.end())
			if n.apply(l.End.At, l.lastItem()); (i+1)%few == 0 {
				n.flush()
				n.roll()
			}
		}
		for range dropped {
			ensure.NoError(t, n.tidy())
			r := n.Read()
			r.totals = nil // so that the new file joins no earlier one
			ensure.NoError(t, n.dropOldest(r, true))
		}
		return n
	}
	// The records of b begin in the middle of a's second file.
	a, b := peer(4, 2), peer(3, 2)
	newNode := func() *node {
		late := openNode(t, Config{})
		late.Skip(a.index, late.view)
		late.index = a.index
		late.apply(time.Now(), state.Changes{})
		<-late.gapOpened
		return late
	}
	late := newNode()
	ensure.NoError(t, late.copyGaps(t.Context(), []Peer{a.Export, b.Export}))
	late.wantUsage(lives, UsageQuery{Since: at, Until: time.Now()})

	late = newNode()
	noTotals := func(ctx context.Context, want Request) (Piece, error) {
		if want.Totals {
			return Piece{}, rpc.Unavailable
		}
		return b.Export(ctx, want)
	}
	if ensure.Error(t, late.copyGaps(t.Context(), []Peer{a.Export, noTotals}), rpc.Unavailable, ""); len(late.totals) > 0 {
		t.Errorf("it took %+v while a peer might have better ones", late.totals)
	}
	if ensure.NoError(t, late.copyGaps(t.Context(), []Peer{a.Export})); len(late.totals) != 1 {
		t.Errorf("from the only peer that is left, it took %+v", late.totals)
	}
}
