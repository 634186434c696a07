package e2e

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

// crashes runs f for each daemon at each of the points. At the small size it runs the sample,
// whose entries read "point/daemon".
func crashes(t *testing.T, points, sample []string, f func(t *testing.T, point string, victim harness.Child)) {
	for _, point := range points {
		for _, victim := range []harness.Child{harness.Server, harness.Hostd, harness.Volumes} {
			if name := point + "/" + string(victim); testsize.Pick(slices.Contains(sample, name), true) {
				t.Run(name, func(t *testing.T) { f(t, point, victim) })
			}
		}
	}
}

// awaitDurable waits until a paused sandbox's capture is in the store.
func (k *keeper) awaitDurable(t *testing.T) {
	t.Helper()
	harness.Eventually(t, func() error {
		if now := k.record(t); now.State != client.SandboxPaused || !now.Durable {
			return fmt.Errorf("%s is %s and not durable: %+v", k.ID, now.State, now.End)
		}
		return nil
	})
}

func TestKillingADaemonInAPauseOrItsUploadLosesNothingPromised(t *testing.T) {
	d := harness.Shared(t)
	points := []string{
		"capture-begun", "capture-stopped", "capture-written", "capture-sealed",
		"volumes-commit-layers", "volumes-commit-partial", "volumes-commit-done",
		"capture-committed", "capture-recorded", "pause-captured", "pause-recorded",
		"volumes-upload-partial", "volumes-upload-pack", "volumes-upload-index", "volumes-upload-layers", "volumes-upload-manifest",
		"durable-reported", "durable-recorded", "volumes-forget",
	}
	sample := []string{"capture-written/hostd", "pause-captured/server", "volumes-upload-pack/volumes"}
	crashes(t, points, sample, func(t *testing.T, point string, victim harness.Child) {
		k := newKeeper(t, d, client.CreateSandboxRequest{})
		k.change(t)
		await := d.KillAt(t, victim, point)
		_, err := d.Client.Pause(harness.Context(t), k.ID, client.PauseRequest{Quick: true})
		await()

		// Without an acknowledgement the sandbox may run or be paused. Pausing again settles it.
		if err != nil {
			var now client.Sandbox
			harness.Eventually(t, func() error {
				_, err := d.Client.Pause(harness.Context(t), k.ID, client.PauseRequest{Quick: true})
				if now = k.record(t); now.State == client.SandboxRunning {
					return fmt.Errorf("pause again: %w", err)
				}
				return nil
			})
			if now.State == client.SandboxEnded {
				// A running VM cannot outlive the process that serves its memory.
				if victim != harness.Volumes || now.End.Cause != "platform" || !strings.Contains(now.End.Reason, "storage server") {
					t.Fatalf("the sandbox ended: %+v", now.End)
				}
				t.Logf("the pause failed (%v), and the sandbox ended: %s", err, now.End.Reason)
				return
			}
		}
		k.awaitDurable(t)
		k.resume(t)
		k.check(t)
	})
	verifyStore(t, d)
}

func TestKillingADaemonInACollectionDeletesNothingInUse(t *testing.T) {
	d := harness.Shared(t)
	k := newKeeper(t, d, client.CreateSandboxRequest{})
	points := []string{"collect-begun", "collect-marked", "collect-pinned", "volumes-sweep-marked", "volumes-sweep-manifests", "volumes-sweep-indexes", "volumes-sweep-packs"}
	crashes(t, points, []string{"volumes-sweep-indexes/volumes"}, func(t *testing.T, point string, victim harness.Child) {
		k.change(t)
		k.pause(t, client.PauseRequest{WaitDurable: true})
		garbage := newKeeper(t, d, client.CreateSandboxRequest{})
		garbage.pause(t, client.PauseRequest{WaitDurable: true})
		await := d.KillAt(t, victim, point)
		garbage.Delete(t)
		pid := d.PID(t, victim)
		harness.Eventually(t, func() error {
			if _, err := d.Client.Collect(harness.Context(t)); d.PID(t, victim) == pid {
				return fmt.Errorf("no collection has reached the point; the last gave %w", err)
			}
			return nil
		})
		await()
		collect(t, d)
		verifyStore(t, d)
		k.resume(t)
		k.check(t)
	})
}

func TestSandboxesOutliveHostdAndEndWithTheVolumeServer(t *testing.T) {
	d := harness.Shared(t)
	running, paused := newKeeper(t, d, client.CreateSandboxRequest{}), newKeeper(t, d, client.CreateSandboxRequest{})
	running.change(t)
	paused.change(t)
	paused.pause(t, client.PauseRequest{})

	d.Kill(t, harness.Hostd)
	harness.Eventually(t, func() error { return running.Agent.Health(harness.Context(t)) })
	running.change(t)

	command, err := running.Agent.Start(harness.Context(t), harness.Script("", "sleep 3600"))
	must(t, err)
	d.Kill(t, harness.Volumes)
	if _, err := command.Wait(nil, nil); err == nil {
		t.Error("a command ended well without its disk")
	}
	if end := running.awaitState(t, client.SandboxEnded).End; end.Cause != "platform" || !strings.Contains(end.Reason, "storage server") {
		t.Errorf("the sandbox ended with %+v", end)
	}
	paused.resume(t)
	paused.check(t)
}

func TestCollectionRacingCreatesAndUploadsDeletesNothingInUse(t *testing.T) {
	d := harness.Shared(t)
	k := newKeeper(t, d, client.CreateSandboxRequest{})
	ctx, stop := context.WithCancel(t.Context())
	passes := make(chan int)
	go func() {
		n := 0
		for ; ctx.Err() == nil && n < 100_000; n++ {
			_, _ = d.Client.Collect(ctx)
		}
		passes <- n
	}()
	defer func() {
		stop()
		t.Logf("%d collections ran meanwhile", <-passes)
	}()
	// Each generation's only parent is deleted as soon as the child exists.
	for range testsize.Pick(2, 15) {
		k.change(t)
		k.pause(t, client.PauseRequest{})
		k.resume(t)
		snapshot := k.snapshot(t, client.CreateSnapshotRequest{})
		k.Delete(t)
		k = k.twin(d.Create(t, client.CreateSandboxRequest{Template: snapshot.ID}), k.kept)
		must(t, d.Client.DeleteSnapshot(harness.Context(t), snapshot.ID))
	}
	k.check(t)
	k.pause(t, client.PauseRequest{WaitDurable: true})
	verifyStore(t, d)
}
