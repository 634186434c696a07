package controlplane_test

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

// breakStore makes every wait for an upload fail at once.
func (c *cluster) breakStore() {
	c.host.StallUploads(true)
	c.host.Intercept(string(hostrpc.WaitDurable), func(context.Context, func()) error { return rpc.Errorf(rpc.Unavailable, "the store is down") })
}

func TestAPauseWaitsForTheStoreUnlessToldNotTo(t *testing.T) {
	c := startCluster(t)
	policy := c.policy(client.SnapshotPolicySpec{}, 0)
	c.breakStore()
	for _, test := range []struct {
		policy, call string
		waits        bool
	}{
		{``, `{}`, true},
		{``, `{"wait_durable":false}`, false},
		{`,"wait_durable":false`, `{}`, false},
		{`,"wait_durable":false`, `{"wait_durable":true}`, true},
		{`,"wait_durable":true`, `{"wait_durable":false}`, true},
	} {
		path := "/warren/v1/snapshot-policies/" + policy.ID
		c.want(http.StatusOK, http.MethodPut, path, `{"name":"rules"`+test.policy+`}`)
		if body := c.want(http.StatusOK, http.MethodGet, path, "").body; !strings.Contains(body, `{"name":"rules"`+test.policy+`}`) {
			t.Errorf("the policy reads back as %s", body)
		}
		sb := c.create("web")
		res := c.send(http.MethodPost, "/warren/v1/sandboxes/"+sb.ID+"/pause", test.call)
		if waited := strings.Contains(res.body, "the store is down"); waited != test.waits || c.get(sb.ID).State != client.SandboxPaused {
			t.Errorf("%+v gives %d %s", test, res.status, res.body)
		}
	}
	c.want(http.StatusBadRequest, http.MethodPut, "/warren/v1/snapshot-policies/rules", `{"name":"rules","wait_durabel":false}`)
}

func TestARepeatedPauseIsNotTakenForSuccessUntilItIsDurable(t *testing.T) {
	c := startCluster(t)
	c.breakStore()
	path := "/sandboxes/" + c.create("base").ID + "/pause"
	for range 2 {
		c.want(http.StatusInternalServerError, http.MethodPost, path, "")
	}
	c.host.Intercept(string(hostrpc.WaitDurable), nil)
	c.host.StallUploads(false)
	c.want(http.StatusConflict, http.MethodPost, path, "")
}

func TestAFailedReadLeavesTheSandboxPaused(t *testing.T) {
	c := startCluster(t)
	sb := c.create("base")
	c.write(sb, "work")
	before := c.store.Captures()
	c.pause(sb.ID)
	c.awaitIdleHost(0)
	capture := slices.DeleteFunc(c.store.Captures(), func(id string) bool { return slices.Contains(before, id) })[0]
	c.store.Copy(capture, "aside")
	c.store.Remove(capture)
	if res := c.want(http.StatusInternalServerError, http.MethodPost, "/sandboxes/"+sb.ID+"/connect", `{"timeout":60}`); !strings.Contains(res.body, capture) {
		t.Errorf("the reply does not name the cause: %s", res.body)
	}
	if got := must(c.Verify(c.ctx)); len(got.Problems) != 1 || !slices.Equal(got.Problems[0].UsedBy, []string{"sandbox " + sb.ID}) {
		t.Errorf("verify gives %+v", got)
	}
	c.store.Copy("aside", capture)
	must(c.Collect(c.ctx))
	c.wantGuest(c.resume(sb.ID), "work", "work")

	// What one host cannot read, another may.
	c.pause(sb.ID)
	other := c.join(simhost.Config{})
	c.host.Intercept(string(hostrpc.Start), func(context.Context, func()) error { return rpc.Errorf(rpc.Damaged, "a bad cache") })
	if got := c.resume(sb.ID); got.Host != other.ID() {
		t.Errorf("it resumed as %+v", got)
	}
}

// wantKept checks that the text ends with a snapshot that holds the data, and that is kept for a week.
func (c *cluster) wantKept(text, data string) {
	c.t.Helper()
	s, err := c.Snapshot(c.ctx, text[strings.LastIndex(text, " ")+1:])
	if err != nil || time.Until(s.ExpiresAt).Round(time.Hour) != 7*24*time.Hour {
		c.t.Fatalf("%q names %+v: %v", text, s, err)
	}
	c.wantGuest(c.create(s.ID), data, data)
}

// resumed returns a sandbox that has "paused" in its last durable capture, which no snapshot holds, and "later" now.
func (c *cluster) resumed(template string) client.Sandbox {
	sb := c.create(template)
	c.write(sb, "paused")
	c.pause(sb.ID)
	c.write(c.resume(sb.ID), "later")
	return sb
}

func TestALostHostsSandboxesAreKeptAndItHandsInTheRest(t *testing.T) {
	c := startLeased(t, "restore", 2*testLease)
	running, paused, leased, fresh := c.resumed("base"), c.resumed("base"), c.resumed("web"), c.create("base")
	c.write(fresh, "later")
	c.host.StallUploads(true)
	c.quickPause(paused.ID)
	c.quickPause(leased.ID)
	// Keeping takes no quota.
	c.snapshot(c.onSecondHost().ID, "")
	must(c.UpdateTeam(c.ctx, "default", client.TeamSpec{Name: "default", Quota: client.Resources{Snapshots: 1}}))
	c.host.Down()

	reason := func(sb client.Sandbox) string {
		if now := c.get(sb.ID); now.End != nil {
			return now.End.Reason
		} else if now.Restored != nil {
			return now.Restored.Reason
		}
		return ""
	}
	all := []client.Sandbox{running, paused, leased, fresh}
	for _, sb := range all {
		eventually(t, "the sandbox is given up", func() bool { return strings.Contains(reason(sb), "was lost") })
	}
	c.restart()
	eventually(t, "collection goes on", func() bool { return errOf(c.Collect(c.ctx)) == nil })
	c.wantKept(reason(running), "paused")
	c.wantKept(reason(paused), "paused")
	if kept := c.snapshots(fresh.ID); len(kept) != 0 {
		t.Errorf("of a sandbox that was never captured there is %+v", kept)
	}

	// The host cannot upload at first, and must be left with what it has until it can.
	asked := c.host.Calls(string(hostrpc.WaitDurable))
	check(t, c.host.Up())
	eventually(t, "the host is asked for its captures", func() bool { return c.host.Calls(string(hostrpc.WaitDurable)) >= asked+len(all) })
	c.restart()
	c.host.StallUploads(false)
	c.awaitIdleHost(0)
	for _, sb := range all {
		c.wantKept(reason(sb), "later")
	}
}

// onSecondHost adds a host, cordons the first, and returns a new sandbox.
func (c *cluster) onSecondHost() client.Sandbox {
	c.join(simhost.Config{})
	must(c.CordonHost(c.ctx, c.host.ID()))
	return c.create("base")
}

func TestAFaultOfThePlatformKeepsTheLastDurableCapture(t *testing.T) {
	c := startCluster(t)
	failed, wiped, panicked := c.resumed("base"), c.resumed("base"), c.resumed("base")
	c.host.End(failed.ID, hostrpc.PlatformFault, "a pack is missing")
	c.host.End(panicked.ID, hostrpc.WorkloadFault, "kernel panic")
	c.awaitState(failed.ID, client.SandboxEnded)
	c.awaitState(panicked.ID, client.SandboxEnded)
	c.host.StallUploads(true)
	c.quickPause(wiped.ID)
	c.host.Wipe()
	for _, sb := range []client.Sandbox{failed, wiped} {
		reason := c.awaitState(sb.ID, client.SandboxEnded).End.Reason
		check(t, c.DeleteSandbox(c.ctx, sb.ID))
		must(c.Collect(c.ctx))
		c.wantKept(reason, "paused")
	}
	if kept := c.snapshots(panicked.ID); len(kept) != 0 {
		t.Errorf("the workload's own fault left %+v", kept)
	}
}

func TestAnUploadThatItsLostHostNeverReportedCounts(t *testing.T) {
	c := startLeased(t, "end", 2*testLease)
	sb := c.resumed("base")
	c.host.StallUploads(true)
	c.quickPause(sb.ID)
	c.join(simhost.Config{})
	c.host.Down()
	c.host.StallUploads(false)
	eventually(t, "the pause is durable", func() bool { return c.get(sb.ID).Durable })
	c.wantGuest(c.resume(sb.ID), "later", "later")
}
