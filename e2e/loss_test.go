package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
)

func TestClusterKeepsWhatALostHostHad(t *testing.T) {
	c := startCluster(t, harness.ClusterOptions{ServerArgs: []string{"--host-lost-after", "40s"}})
	h := &hostTrial{Cluster: c, victim: c.Hosts[0], spare: c.Hosts[1]}
	underLoad(t, c, "kill of a host straight after a pause", h.killAfterPause)
	underLoad(t, c, "return of a lost host", h.loseAndReturn)
}

func (h *hostTrial) witnessOnVictim(t *testing.T) *witness {
	t.Helper()
	h.Warren(t, "host", "cordon", h.spare.ID).OK(t)
	w := &witness{Sandbox: h.Create(t, client.CreateSandboxRequest{TimeoutSeconds: 3600}), api: h.Client}
	h.Warren(t, "host", "uncordon", h.spare.ID).OK(t)
	w.change(t)
	return w
}

func (w *witness) pause(t *testing.T) {
	t.Helper()
	_, err := w.api.Pause(harness.Context(t), w.ID, client.PauseRequest{})
	must(t, err)
}

func (w *witness) resume(t *testing.T) {
	t.Helper()
	harness.Eventually(t, func() error {
		_, err := w.api.Resume(harness.Context(t), w.ID, client.ResumeRequest{TimeoutSeconds: 3600})
		return err
	})
}

func (h *hostTrial) killAfterPause(t *testing.T, load *harness.Load) {
	w := h.witnessOnVictim(t)
	w.Sh(t, "head -c 32M /dev/urandom > /dev/shm/ballast")
	load.AllowLoss(h.victim)
	w.pause(t)
	h.victim.Kill(t)
	w.resume(t)
	wantEqual(t, "the testimony on the other host", w.testimony(t), w.last)
	w.Delete(t)
	h.victim.Start(t)
}

func (h *hostTrial) loseAndReturn(t *testing.T, load *harness.Load) {
	w := h.witnessOnVictim(t)
	w.pause(t)
	w.resume(t)
	wantEqual(t, "the host after a resume", w.record(t).Host, h.victim.ID)
	w.saved = w.last
	w.change(t)

	// The reason names a snapshot last.
	wantSnapshot := func(phrase, testimony string) {
		var reason string
		harness.Eventually(t, func() error {
			if end := w.record(t).End; end != nil {
				reason = end.Reason
			}
			if !strings.Contains(reason, phrase) {
				return fmt.Errorf("the reason is %q", reason)
			}
			return nil
		})
		harness.Eventually(t, func() error {
			_, err := h.Client.Collect(harness.Context(t))
			return err
		})
		child := h.Create(t, client.CreateSandboxRequest{Template: reason[strings.LastIndex(reason, " ")+1:]})
		wantEqual(t, "the testimony in the snapshot", child.Sh(t, testify), testimony)
		child.Delete(t)
	}
	load.AllowLoss(h.victim)
	h.victim.Partition(t)
	wantSnapshot("last durable state", w.saved)
	h.victim.Heal(t)
	wantSnapshot("has since returned", w.last)
}
