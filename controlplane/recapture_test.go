package controlplane_test

import (
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

func wantLoadFailure(t *testing.T, err error) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), "the VMM cannot load capture") {
		t.Fatalf("got %v, want the VMM's refusal", err)
	}
}

func TestWhatAHostCannotLoadIsCapturedAgain(t *testing.T) {
	for source, disk := range map[string]string{"base": "base", "r.test/app:1": "image app"} {
		t.Run(source, func(t *testing.T) {
			c := startCluster(t)
			c.store.Publish("r.test/app:1", imageOf("app"))
			refused := c.guest(c.create(source)).Capture
			builds := len(c.host.Builds())
			c.host.RefuseLoads(func(capture string) bool { return capture == refused })

			var waits []func() error
			for range 8 {
				waits = append(waits, async(func() error { return createIn(c.Client, source) }))
			}
			for _, wait := range waits {
				check(t, wait())
			}
			starts := c.host.Calls(string(hostrpc.Start))
			c.wantGuest(c.create(source), disk, "")
			c.wantCalls(string(hostrpc.Start), starts+1)

			// The next leader finds the new capture.
			c.restart()
			c.awaitHealth()
			c.wantGuest(c.create(source), disk, "")
			c.wantCalls(string(hostrpc.Build), builds+1)
		})
	}
}

func TestAHostThatLoadsNothingCapturesOnlyAFewTimes(t *testing.T) {
	for _, source := range []string{"web", "r.test/app:1"} {
		t.Run(source, func(t *testing.T) {
			c := startCluster(t)
			c.build(client.TemplateSpec{Name: "web"})
			c.store.Publish("r.test/app:1", imageOf("app"))
			c.create(source)
			builds := len(c.host.Builds())
			c.host.RefuseLoads(func(string) bool { return true })
			// One new capture for each leader, and three in all.
			for _, added := range []int{1, 2, 3, 3} {
				for range 2 {
					wantLoadFailure(t, createIn(c.Client, source))
				}
				c.wantCalls(string(hostrpc.Build), builds+added)
				c.restart()
				c.awaitHealth()
			}
			wantLoadFailure(t, createIn(c.Client, source))
			c.host.RefuseLoads(nil)
			c.create(source)
		})
	}
}

func TestAPoolRefillsWithANewCapture(t *testing.T) {
	c := startCluster(t)
	base := must(c.Template(c.ctx, "base"))
	c.host.RefuseLoads(func(capture string) bool { return capture == base.CaptureID })
	c.pool(client.PoolSpec{Name: "warm", TemplateID: base.ID, Warm: 2})
	c.awaitWarm(2)
	c.wantCalls(string(hostrpc.Build), 2)
}

func TestAPausedSandboxThatFailsToLoadKeepsItsData(t *testing.T) {
	c := startCluster(t)
	sb := c.create("base")
	c.write(sb, "work")
	must(c.Pause(c.ctx, sb.ID, client.PauseRequest{WaitDurable: true}))
	c.host.RefuseLoads(func(string) bool { return true })
	wantLoadFailure(t, errOf(c.Resume(c.ctx, sb.ID, client.ResumeRequest{})))
	must(c.Collect(c.ctx))
	if got := c.get(sb.ID).State; got != client.SandboxPaused {
		t.Fatalf("the sandbox is %s", got)
	}
	c.wantCalls(string(hostrpc.Build), 1)

	// Its own host is asked first, and then another of the class.
	c.join(simhost.Config{})
	c.wantGuest(c.resume(sb.ID), "work", "work")
}
