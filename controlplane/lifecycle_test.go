package controlplane_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

func TestDeadlinesEndOrPause(t *testing.T) {
	c := startCluster(t)
	ending, staying := c.create("base"), c.create("base")
	pausing := c.e2bCreate(`{"autoPause":true,"autoResume":{"enabled":true}}`).sandbox()
	booting := c.e2bCreate(`{"autoPause":true,"autoPauseMemory":false}`).sandbox()
	for _, sb := range []client.Sandbox{ending, pausing, booting} {
		c.write(sb, "work")
		must(c.SetTimeout(c.ctx, sb.ID, client.TimeoutRequest{TimeoutSeconds: 1}))
	}
	c.restart()

	if got := c.awaitState(ending.ID, client.SandboxEnded); got.End.Cause != "timeout" {
		t.Errorf("it ended with %+v", got.End)
	}
	c.want(http.StatusNotFound, http.MethodGet, "/sandboxes/"+ending.ID, "")
	c.want(http.StatusNotFound, http.MethodDelete, "/sandboxes/"+ending.ID, "")
	c.awaitState(pausing.ID, client.SandboxPaused)
	c.wantGuest(pausing, "work", "work")
	c.awaitState(booting.ID, client.SandboxPaused)
	c.wantGuest(c.resume(booting.ID), "work", "")
	c.guest(staying)
	c.awaitIdleHost(3)
}

func TestASandboxWhoseVMDiesSaysWhy(t *testing.T) {
	c := startCluster(t)
	panicked, vanished := c.create("base"), c.create("base")
	c.host.End(panicked.ID, hostrpc.WorkloadFault, "Kernel panic")
	if res := c.sendGuest(panicked, http.MethodGet, ""); res.status != http.StatusBadGateway || !strings.Contains(res.body, "Kernel panic") {
		t.Errorf("the gateway answers %d %s", res.status, res.body)
	}
	if end := c.get(panicked.ID).End; end == nil || end.Cause != "workload" || end.Reason != "Kernel panic" {
		t.Errorf("it ended with %+v", end)
	}
	c.awaitIdleHost(1)
	c.host.Wipe()
	if end := c.awaitState(vanished.ID, client.SandboxEnded).End; end.Cause != "platform" {
		t.Errorf("it ended with %+v", end)
	}
	ended := must(c.Sandboxes(c.ctx, client.SandboxFilter{States: []client.SandboxState{client.SandboxEnded}})).Items
	if len(ended) != 2 || len(c.list()) != 0 {
		t.Errorf("%d are listed as ended and %d as alive", len(ended), len(c.list()))
	}
	check(t, c.DeleteSandbox(c.ctx, vanished.ID))
	wantError(t, errOf(c.Sandbox(c.ctx, vanished.ID)), client.ErrNotFound, "")
	wantError(t, c.DeleteSandbox(c.ctx, vanished.ID), client.ErrNotFound, "")
}

func TestDeleteWinsOverAnOperationInFlight(t *testing.T) {
	c := startCluster(t)
	snapshot := c.snapshot(must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{})).ID, "")
	for name, race := range map[string]struct {
		at string
		op func(id string) error
	}{
		"pause":    {string(hostrpc.Capture), func(id string) error { return errOf(c.Pause(c.ctx, id, client.PauseRequest{})) }},
		"fork":     {string(hostrpc.Capture), func(id string) error { return errOf(c.Fork(c.ctx, id, client.ForkRequest{})) }},
		"snapshot": {string(hostrpc.Capture), func(id string) error { return errOf(c.CreateSnapshot(c.ctx, id, client.CreateSnapshotRequest{})) }},
		"resume":   {string(hostrpc.Start), func(id string) error { c.pause(id); return errOf(c.Resume(c.ctx, id, client.ResumeRequest{})) }},
		"rollback": {string(hostrpc.Start), func(id string) error {
			return errOf(c.Rollback(c.ctx, id, client.RollbackRequest{Snapshot: snapshot.ID}))
		}},
	} {
		t.Log(name)
		sb := c.create("base")
		reached, release := c.holdReply(race.at)
		result := async(func() error { return race.op(sb.ID) })
		<-reached
		check(t, c.DeleteSandbox(c.ctx, sb.ID))
		release()
		wantError(t, result(), client.ErrNotFound, "deleted")
		c.awaitIdleHost(1)
		if len(c.list()) != 1 || len(c.snapshots("")) != 1 {
			t.Fatalf("%s left %+v", name, c.list())
		}
	}
	c.awaitStored(2)
}

func TestACreateFailsIfItsTemplateIsDeletedMeanwhile(t *testing.T) {
	c := startCluster(t)
	c.build(client.TemplateSpec{Name: "web"})
	reached, release := c.holdReply(string(hostrpc.Start))
	result := async(func() error { return errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "web"})) })
	<-reached
	check(t, c.DeleteTemplate(c.ctx, "web"))
	release()
	wantError(t, result(), client.ErrNotFound, "web")
	c.awaitIdleHost(0)
}

func TestSlowOperationsAreSafeFromReconciliationAndFromTheirCallers(t *testing.T) {
	c := startCluster(t)
	awaitReports := func() {
		for range 3 {
			seen := must(c.Hosts(c.ctx))[0].LastSeenAt
			eventually(t, "the host reports", func() bool { return must(c.Hosts(c.ctx))[0].LastSeenAt.After(seen) })
		}
	}
	reached, release := c.holdReply(string(hostrpc.Start))
	created := async(func() error { return errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{})) })
	<-reached
	awaitReports()
	release()
	check(t, created())
	sb := c.get(c.list()[0].ID)
	c.write(sb, "work")

	c.host.StallUploads(true)
	reached, release = c.holdReply(string(hostrpc.Capture))
	impatient, leave := context.WithCancel(c.ctx)
	paused := async(func() error { return errOf(c.Pause(impatient, sb.ID, client.PauseRequest{})) })
	<-reached
	leave()
	wantError(t, paused(), context.Canceled, "")
	awaitReports()
	release()
	c.awaitState(sb.ID, client.SandboxPaused)
	c.wantGuest(c.resume(sb.ID), "work", "work")
}

func TestARestartInMidOperationLosesNothingAndLeavesNothing(t *testing.T) {
	c := startCluster(t)
	pausing, resuming, saving := c.create("base"), c.create("base"), c.create("base")
	c.write(pausing, "one")
	c.write(resuming, "two")
	c.host.StallUploads(true)
	c.quickPause(resuming.ID)
	results := []func() error{async(func() error { return errOf(c.CreateSnapshot(c.ctx, saving.ID, client.CreateSnapshotRequest{})) })}
	eventually(t, "the snapshot waits for its upload", func() bool {
		_, held := c.host.Holdings()
		return held >= 2 && c.host.Calls(string(hostrpc.Capture)) == 2
	})

	captured, _ := c.holdReply(string(hostrpc.Capture))
	c.holdReply(string(hostrpc.Start))
	results = append(results,
		async(func() error { return errOf(c.Pause(c.ctx, pausing.ID, client.PauseRequest{})) }),
		async(func() error { return errOf(c.Resume(c.ctx, resuming.ID, client.ResumeRequest{})) }),
		async(func() error { return errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{})) }))
	<-captured
	eventually(t, "both VMs have started", func() bool { return c.host.Calls(string(hostrpc.Start)) == 5 })
	c.stop()
	for _, result := range results {
		wantError(t, result(), nil, "")
	}
	c.host.Intercept(string(hostrpc.Capture), nil)
	c.host.Intercept(string(hostrpc.Start), nil)
	c.start()

	c.awaitState(pausing.ID, client.SandboxPaused)
	eventually(t, "the strays are stopped", func() bool { vms, _ := c.host.Holdings(); return vms == 1 })
	c.wantGuest(pausing, "one", "one")
	c.wantGuest(c.resume(resuming.ID), "two", "two")
	if len(c.list()) != 3 || len(c.snapshots("")) != 0 {
		t.Errorf("there are %d sandboxes and %d snapshots", len(c.list()), len(c.snapshots("")))
	}
}

func TestOperationsRideOutARestartOfHostd(t *testing.T) {
	c := startCluster(t)
	pausing, reading, deleted := c.create("base"), c.create("base"), c.create("base")
	c.host.Down()
	results := []func() error{
		async(func() error { return errOf(c.Pause(c.ctx, pausing.ID, client.PauseRequest{})) }),
		async(func() error { return errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{})) }),
	}
	check(t, c.DeleteSandbox(c.ctx, deleted.ID))
	up := async(c.host.Up)
	c.guest(reading)
	for _, result := range append(results, up) {
		check(t, result())
	}
	c.awaitIdleHost(2)
}

func TestLostRepliesFromTheHostAreMadeGood(t *testing.T) {
	c := startCluster(t)
	loseNextReply := func(method string) {
		c.host.Intercept(method, func(_ context.Context, serve func()) error {
			c.host.Intercept(method, nil)
			serve()
			panic(http.ErrAbortHandler)
		})
	}
	loseNextReply(string(hostrpc.Start))
	sb := c.create("base")
	c.write(sb, "work")
	loseNextReply(string(hostrpc.Capture))
	c.wantGuest(c.create(c.snapshot(sb.ID, "").ID), "work", "work")
	loseNextReply(string(hostrpc.Capture))
	c.pause(sb.ID)
	c.wantGuest(c.resume(sb.ID), "work", "work")
	c.awaitIdleHost(2)
}

func TestAFailedOperationLeavesTheSandboxAsItWas(t *testing.T) {
	c := startCluster(t)
	sb := c.create("base")
	snapshot := c.snapshot(sb.ID, "")
	c.write(sb, "work")
	refuse := func(context.Context, func()) error { return rpc.Errorf(rpc.Internal, "no space left on device") }
	c.host.Intercept(string(hostrpc.Capture), refuse)
	c.host.Intercept(string(hostrpc.Start), refuse)
	res := c.want(http.StatusInternalServerError, http.MethodPost, "/sandboxes/"+sb.ID+"/pause", "")
	if !strings.Contains(res.body, "no space left") || res.header.Get("Should-Retry") != "false" {
		t.Errorf("got %v %s", res.header, res.body)
	}
	wantError(t, errOf(c.Rollback(c.ctx, sb.ID, client.RollbackRequest{Snapshot: snapshot.ID})), nil, "no space left")
	c.wantGuest(sb, "work", "work")

	c.host.Intercept(string(hostrpc.Capture), nil)
	c.pause(sb.ID)
	wantError(t, errOf(c.Resume(c.ctx, sb.ID, client.ResumeRequest{})), nil, "no space left")
	c.host.Intercept(string(hostrpc.Start), nil)
	c.wantGuest(c.resume(sb.ID), "work", "work")
}

func TestRulesThatWereNotRecordedAreUndone(t *testing.T) {
	c := startCluster(t)
	s := c.e2bCreate(`{"allow_internet_access":false}`)
	c.host.Intercept(string(hostrpc.Update), func(_ context.Context, serve func()) error {
		c.host.Intercept(string(hostrpc.Update), nil)
		serve()
		return rpc.Errorf(rpc.Internal, "half done")
	})
	c.want(http.StatusInternalServerError, http.MethodPut, s.path("/network"), `{}`)
	eventually(t, "the internet is off again", func() bool { return len(c.guest(s.sandbox()).Egress.Deny) == 1 })
}

func TestPauseAllPausesWhatCallersHold(t *testing.T) {
	c := startCluster(t)
	c.pool(client.PoolSpec{Warm: 1})
	c.pause(c.create("base").ID)
	sb := c.create("web")
	c.write(sb, "work")
	if got := must(c.PauseAll(c.ctx, client.PauseAllRequest{WaitDurable: true})); got.Paused != 1 || len(got.Failed) != 0 {
		t.Errorf("got %+v", got)
	}
	c.stop()
	c.host.Wipe()
	c.start()
	c.wantGuest(c.resume(sb.ID), "work", "work")
	eventually(t, "the pool has a live sandbox", func() bool { return len(c.host.Guests()) == 2 })
}

// Several callers race on each sandbox while collection runs. Only one writes, so it knows what
// every later read must see.
func TestRandomConcurrentOperationsKeepStateAndLeaveNothing(t *testing.T) {
	c := startCluster(t)
	tolerate := func(err error) {
		if err != nil && !errors.Is(err, client.ErrConflict) && !errors.Is(err, client.ErrNotFound) {
			t.Error(err)
		}
	}
	var wg sync.WaitGroup
	for seed := range uint64(4) {
		sb := must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{AutoResume: true}))
		wg.Go(func() {
			for i := range 15 {
				data := fmt.Sprint("round ", i)
				if res := c.sendGuest(sb, http.MethodPut, data); res.status != http.StatusOK {
					t.Errorf("a write got %d %s", res.status, res.body)
				}
				tolerate(errOf(c.Pause(c.ctx, sb.ID, client.PauseRequest{})))
				if res := c.sendGuest(sb, http.MethodGet, ""); !strings.Contains(res.body, `"Memory":"`+data+`"`) {
					t.Errorf("after writing %q, a read got %d %s", data, res.status, res.body)
				}
			}
			tolerate(c.DeleteSandbox(c.ctx, sb.ID))
		})
		wg.Go(func() {
			for random := rand.New(rand.NewPCG(seed, 1)); errOf(c.Sandbox(c.ctx, sb.ID)) == nil; {
				switch random.IntN(5) {
				case 0:
					tolerate(errOf(c.Pause(c.ctx, sb.ID, client.PauseRequest{})))
				case 1:
					tolerate(errOf(c.Resume(c.ctx, sb.ID, client.ResumeRequest{})))
				case 2:
					children, err := c.Fork(c.ctx, sb.ID, client.ForkRequest{Count: 2})
					for tolerate(err); len(children) > 0; children = children[1:] {
						if child := children[0].Sandbox; child != nil {
							tolerate(c.DeleteSandbox(c.ctx, child.ID))
						}
					}
				case 3:
					s, err := c.CreateSnapshot(c.ctx, sb.ID, client.CreateSnapshotRequest{})
					if tolerate(err); err == nil {
						tolerate(c.DeleteSnapshot(c.ctx, s.ID))
					}
				case 4:
					tolerate(errOf(c.Collect(c.ctx)))
				}
			}
		})
	}
	wg.Wait()
	c.awaitIdleHost(0)
	c.awaitStored(1)
}
