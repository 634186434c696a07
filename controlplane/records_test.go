package controlplane_test

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/testsize"
)

func (c *cluster) createFor(job string) client.Sandbox {
	return must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Metadata: map[string]string{"job": job}}))
}

// runOutOfMemory has a command of the sandbox's use 2 s of CPU time, and be killed.
func (c *cluster) runOutOfMemory(sb client.Sandbox) {
	now := time.Now()
	c.host.Tell(sb.ID, hostrpc.Activity{
		Totals: hostrpc.Totals{CPUMillis: 2000, PeakMemoryMiB: 100, Commands: 1, OOMKills: 1, OOMCommand: "train"},
		CPU:    []hostrpc.CPUSpan{{From: now.UnixMilli() + 1, To: now.UnixMilli() + 2, Millis: 2000}},
		Events: []hostrpc.Event{{At: now, PID: 9, Command: "train"}, {At: now, PID: 9, Command: "train", OutOfMemory: true, Kills: 1}, {At: now, PID: 9, Exit: &hostrpc.Exit{Code: 137}}},
	})
	eventually(c.t, "the command's time has passed", func() bool { return time.Since(now) > 3*time.Millisecond })
}

func (c *cluster) messages(id string) string {
	var all []string
	for _, e := range must(c.SandboxLog(c.ctx, id)) {
		all = append(all, e.Message)
	}
	return strings.Join(all, "; ")
}

// wantKilled finds the one deleted sandbox of job 7 that ran out of memory, and checks that job's usage.
func (c *cluster) wantKilled(id string) {
	c.t.Helper()
	var page client.RecordPage
	eventually(c.t, "a search misses nothing", func() (whole bool) {
		var err error
		page, err = c.Records(c.ctx, client.RecordFilter{SandboxFilter: client.SandboxFilter{Metadata: map[string]string{"job": "7"}}, Cause: client.CauseOutOfMemory})
		return err == nil && len(page.Missing) == 0
	})
	if len(page.Items) != 1 {
		c.t.Fatalf("the search finds %+v", page)
	}
	r := page.Items[0]
	if r.ID != id || r.End.Cause != "deleted" || r.OOMKills != 1 || r.OOMCommand != "train" || r.CPUSeconds != 2 || r.PeakMemoryMB != 100 || len(r.Missing) > 0 {
		c.t.Errorf("the record is %+v", r)
	}
	if log := c.messages(id); log != "Sandbox created; Process started; Process killed for lack of memory; Process ended; Sandbox ended" {
		c.t.Errorf("the log is: %s", log)
	}
	usage := must(c.Usage(c.ctx, client.UsageQuery{By: "metadata.job"}))
	i := slices.IndexFunc(usage.Items, func(u client.UsageItem) bool { return u.Key == "7" })
	if i < 0 || usage.Items[i].CPUSeconds != 2 || math.Abs(usage.Items[i].SandboxSeconds-r.RunningSeconds) > 0.002 || len(usage.Missing) > 0 {
		c.t.Errorf("a sandbox that ran for %v s has the usage %+v", r.RunningSeconds, usage)
	}
}

func TestARecordOutlivesItsSandboxAndARestart(t *testing.T) {
	c := startCluster(t)
	sb, other := c.createFor("7"), c.createFor("8")
	c.runOutOfMemory(sb)
	c.runOutOfMemory(other)
	// The first reply is lost, so the host gives its items again.
	var once sync.Once
	c.host.Intercept(string(hostrpc.TakeActivity), func(_ context.Context, serve func()) error {
		serve()
		once.Do(func() { panic(http.ErrAbortHandler) })
		return nil
	})
	check(t, c.DeleteSandbox(c.ctx, sb.ID))
	c.wantKilled(sb.ID)
	wantError(t, errOf(c.Sandbox(c.ctx, sb.ID)), client.ErrNotFound, "deleted")
	c.want(http.StatusNotFound, http.MethodGet, "/sandboxes/"+sb.ID, "")

	c.restart() // from Raft's log
	c.wantKilled(sb.ID)
	c.restart() // so that the snapshot's last entry is no command
	check(t, c.Compact(c.ctx))
	c.restart()
	c.wantKilled(sb.ID)

	c.host.Intercept(string(hostrpc.TakeActivity), func(context.Context, func()) error { return rpc.Errorf(rpc.Internal, "broken") })
	if r, usage := must(c.Record(c.ctx, other.ID)), must(c.Usage(c.ctx, client.UsageQuery{})); len(r.Missing) != 1 || len(usage.Missing) != 1 || r.OOMKills != 1 {
		t.Errorf("with a host that does not answer, the record is %+v and usage misses %q", r, usage.Missing)
	}
}

func TestRecordsAreListedInPagesAndOnlyToTheirTeam(t *testing.T) {
	c := startCluster(t)
	team := func() *cluster {
		must(c.CreateTeam(c.ctx, client.TeamSpec{Name: "red"}))
		var key client.Key
		c.want(http.StatusCreated, http.MethodPost, "/warren/v1/keys", `{"role":"admin","team":"red"}`).into(&key)
		return c.as(key)
	}
	red := team()
	theirs := red.createFor("7")
	var want []string
	for i := range 7 {
		sb := c.createFor("7")
		if want = append([]string{sb.ID}, want...); i%2 == 0 {
			check(t, c.DeleteSandbox(c.ctx, sb.ID))
		}
	}
	c.createFor("8")
	search := func(as *cluster, f client.RecordFilter) (found []string) {
		for f.Limit, f.Metadata = 2, map[string]string{"job": "7"}; ; {
			page := must(as.Records(c.ctx, f))
			for _, r := range page.Items {
				found = append(found, r.ID)
			}
			if f.NextToken = page.NextToken; f.NextToken == "" {
				return found
			}
			// One that ends between two pages comes once.
			_ = c.DeleteSandbox(c.ctx, want[3])
		}
	}
	check(t, red.DeleteSandbox(c.ctx, theirs.ID))
	for name, test := range map[string]struct{ got, want []string }{
		"the team's":  {search(c, client.RecordFilter{}), want},
		"the running": {search(c, client.RecordFilter{SandboxFilter: client.SandboxFilter{States: []client.SandboxState{client.SandboxRunning}}}), []string{want[1], want[5]}},
		"the deleted": {search(c, client.RecordFilter{Cause: "deleted"}), []string{want[0], want[2], want[3], want[4], want[6]}},
		"another's":   {search(red, client.RecordFilter{}), []string{theirs.ID}},
		"all teams'":  {search(c, client.RecordFilter{SandboxFilter: client.SandboxFilter{AllTeams: true, Template: "base"}}), append(slices.Clone(want), theirs.ID)},
	} {
		if !slices.Equal(test.got, test.want) {
			t.Errorf("%s are %v, want %v", name, test.got, test.want)
		}
	}
	if mine, all := must(red.Usage(c.ctx, client.UsageQuery{})), must(c.Usage(c.ctx, client.UsageQuery{})); len(mine.Items) != 1 || mine.Items[0].Key != "red" || len(all.Items) != 2 {
		t.Errorf("a team sees %+v, and the cluster's admin %+v", mine.Items, all.Items)
	}

	// A new team of the same name inherits nothing.
	check(t, c.DeleteTeam(c.ctx, "red"))
	red = team()
	wantError(t, errOf(red.Record(c.ctx, theirs.ID)), client.ErrNotFound, "")
	wantError(t, errOf(red.SandboxLog(c.ctx, want[0])), client.ErrNotFound, "")
	if found, usage := search(red, client.RecordFilter{}), must(red.Usage(c.ctx, client.UsageQuery{})); len(found)+len(usage.Items) > 0 {
		t.Errorf("the new team has %v and %+v", found, usage.Items)
	}
	for _, query := range []string{"records?cause=killed", "records?state=warm", "usage?by=metadata.", "usage?since=-1h", "usage?since=1h&until=2h", "usage?since=soon"} {
		c.want(http.StatusBadRequest, http.MethodGet, "/warren/v1/"+query, "")
	}
}

func TestLineageAndUsageFollowPausesForksAndSnapshots(t *testing.T) {
	c := startCluster(t)
	root := c.createFor("7")
	c.write(root, "four")
	snapshot := c.snapshot(root.ID, "base-camp")
	child := c.create(snapshot.ID)
	forks := must(c.Fork(c.ctx, child.ID, client.ForkRequest{Count: 2}))
	leaf := forks[0].Sandbox.ID
	c.pause(root.ID)
	c.resume(root.ID)
	must(c.Rollback(c.ctx, root.ID, client.RollbackRequest{Snapshot: snapshot.ID}))
	c.pause(root.ID)

	// The snapshot and the last pause each hold a page and two words, and time has stopped for the job.
	job := func() client.UsageItem {
		items := must(c.Usage(c.ctx, client.UsageQuery{By: "metadata.job"})).Items
		return items[slices.IndexFunc(items, func(u client.UsageItem) bool { return u.Key == "7" })]
	}
	if u, r := job(), must(c.Record(c.ctx, root.ID)); u.StoredBytes != 2*(4096+8) || u.SandboxSeconds != job().SandboxSeconds || math.Abs(u.SandboxSeconds-r.RunningSeconds) > 0.002 {
		t.Errorf("a paused sandbox that ran for %v s has used %+v", r.RunningSeconds, u)
	}
	check(t, c.DeleteSandbox(c.ctx, root.ID), c.DeleteSandbox(c.ctx, child.ID), c.DeleteSandbox(c.ctx, forks[1].Sandbox.ID), c.DeleteSnapshot(c.ctx, snapshot.ID))
	if log := c.messages(root.ID); log != "Sandbox created; Sandbox paused; Sandbox resumed; Sandbox rolled back; Sandbox paused; Sandbox ended" || job().StoredBytes != 0 {
		t.Errorf("the job stores %d bytes, and the log is: %s", job().StoredBytes, log)
	}

	describe := func(page client.LineagePage) (all []string) {
		for _, n := range page.Items {
			all = append(all, fmt.Sprint(n.ID, " ", n.State, " ", n.HasChildren))
		}
		return all
	}
	want := []string{leaf + " running false", child.ID + " ended true", snapshot.ID + " deleted true", root.ID + " ended true"}
	var first client.LineagePage
	c.want(http.StatusOK, http.MethodGet, "/warren/v1/lineage/"+leaf+"?limit=2", "").into(&first)
	if got := append(describe(first), describe(must(c.Lineage(c.ctx, leaf, first.NextToken)))...); !slices.Equal(got, want) {
		t.Errorf("the ancestry is %q, want %q", got, want)
	}
	for parent, want := range map[string][]string{root.ID: want[2:3], snapshot.ID: want[1:2], child.ID: {forks[1].Sandbox.ID + " ended false", want[0]}, leaf: nil} {
		if got := describe(must(c.Children(c.ctx, parent, ""))); !slices.Equal(got, want) {
			t.Errorf("the children of %s are %q, want %q", parent, got, want)
		}
	}
}

func TestRecordsSurviveTheReplacementOfEveryNode(t *testing.T) {
	testsize.OnlyFull(t, "Raft sends a snapshot only to a node that is over 10,000 commands behind")
	n := startNodes(t, 1)
	sb, busy := n.createFor("7"), n.createFor("8")
	n.runOutOfMemory(sb)
	check(t, n.DeleteSandbox(n.ctx, sb.ID))
	n.wantKilled(sb.ID)
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			sb := n.create("base")
			for range 1300 {
				must(n.SetTimeout(n.ctx, sb.ID, client.TimeoutRequest{TimeoutSeconds: 600}))
			}
		})
	}
	wg.Wait()
	check(t, n.Compact(n.ctx))

	founder := n.leader()
	late := n.addNode()
	if len(must(os.ReadDir(filepath.Join(late.cfg.DataDir, "raft", "snapshots")))) == 0 {
		t.Fatal("the new node caught up without a snapshot")
	}
	eventually(t, "the first node is removed", func() bool { return n.RemoveNode(n.ctx, founder.id) == nil })
	founder.stop()
	founder.stop = nil
	n.Client = n.clientOf(late)
	n.wantKilled(sb.ID)

	// With no peer left to ask, a node that has lost its records says so.
	check(t, n.Compact(n.ctx))
	n.stopNode(late)
	check(t, os.RemoveAll(filepath.Join(late.cfg.DataDir, "raft", "records")))
	n.startNode(late)
	eventually(t, "the node knows that no other has them", func() bool {
		err := errOf(n.Record(n.ctx, "i"+strings.Repeat("0", 19)))
		return strings.Contains(fmt.Sprint(err), "has no records of what happened before")
	})
	if r := must(n.Record(n.ctx, busy.ID)); len(r.Missing) == 0 {
		t.Errorf("the record is %+v", r)
	}
}
