package e2e

import (
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

// TestClusterSurvivesItsHosts drains under load. This one is small enough for the lab.
func TestADrainMovesARunningAndAPausedSandbox(t *testing.T) {
	testsize.OnlyFullOrLab(t, "it costs a cold boot")
	d := harness.Start(t, harness.Options{Args: []string{"--hosts", "2"}})
	ctx := harness.Context(t)
	running := &witness{Sandbox: d.Create(t, client.CreateSandboxRequest{}), api: d.Client}
	running.change(t)
	from := running.Host

	// A fork starts beside its parent.
	children, err := d.Client.Fork(ctx, running.ID, client.ForkRequest{TimeoutSeconds: 3600})
	must(t, err)
	paused := &witness{Sandbox: d.Attach(t, *children[0].Sandbox), api: d.Client}
	wantEqual(t, "the fork's host", paused.Host, from)
	paused.change(t)
	_, err = d.Client.Pause(ctx, paused.ID, client.PauseRequest{Quick: true})
	must(t, err)

	wantEqual(t, "the drain's result", d.Warren(t, "host", "drain", from).OK(t), from+" is drained")
	_, err = d.Client.Resume(ctx, paused.ID, client.ResumeRequest{})
	must(t, err)
	for _, w := range []*witness{running, paused} {
		wantEqual(t, "the data and the process after the drain", w.testimony(t), w.last)
		if now := w.record(t); now.Host == from || now.Restored != nil {
			t.Errorf("%+v has become %+v", w.Sandbox.Sandbox, now)
		}
	}
}
