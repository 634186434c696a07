package state

import (
	"slices"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

func leased(id string) Sandbox {
	sb := sandbox(id, Running)
	sb.Lease = time.Second
	return sb
}

func checkpoint(id, capture string, second int) Command {
	return RecordCapture{
		VM: vm(id, 1), Capture: Capture{ID: capture, Holder: "h", CreatedAt: at(second)},
		Snapshot: Snapshot{ID: "s" + capture, PolicyID: "r", CreatedAt: at(second)}, KeepLast: 2,
	}
}

func TestALeasedSandboxKeepsItsLastDurableCaptureThroughPruning(t *testing.T) {
	s := withTemplate(t)
	for _, step := range []struct {
		command Command
		want    string
	}{
		{add(leased("x")), "built"},
		{checkpoint("x", "c1", 1), "built"},
		{MarkDurable{[]string{"c1"}}, "c1"},
		{checkpoint("x", "c2", 2), "c1"},
		{checkpoint("x", "c3", 3), "c1"},
		{checkpoint("x", "c4", 4), "c1"},
		{MarkDurable{[]string{"c3"}}, "c3"},
		{PauseSandbox{VM: vm("x", 1), Capture: Capture{ID: "c5", Holder: "h", CreatedAt: at(5)}}, "c3"},
		{LoseCapture{Capture: "c5", Reason: "gone", At: at(6)}, "c3"},
	} {
		apply(t, s, step.command)
		sb, _ := s.View().SandboxByID("x")
		if c, _ := s.View().LastDurable(sb); c.ID != step.want {
			t.Fatalf("after %+v the last durable capture is %q, want %q", step.command, c.ID, step.want)
		}
		if err := checkInvariants(s.View()); err != nil {
			t.Fatalf("after %+v: %v", step.command, err)
		}
	}
	sb, _ := s.View().SandboxByID("x")
	if want := (Restored{1, "gone", at(6), at(3)}); sb.Phase != Paused || sb.Displaced || sb.Capture != "c3" || sb.Restored != want {
		t.Errorf("the paused sandbox is now %+v", sb)
	}
}

func TestARestoreShutsOutTheOldRunAndNeedsALease(t *testing.T) {
	s := withTemplate(t)
	apply(t, s, add(leased("x"), sandbox("plain", Running)), checkpoint("x", "c1", 1), RestoreSandbox{VM: vm("x", 1), Epoch: 2, At: at(2)})
	refuse(t, s, RestoreSandbox{VM: vm("plain", 1), Epoch: 3}, ErrStale)
	for _, late := range []Command{checkpoint("x", "c2", 3), RunSandbox{VM: vm("x", 1)}, EndSandbox{VM: vm("x", 1)}, RestoreSandbox{VM: vm("x", 1)}} {
		refuse(t, s, late, ErrStale)
	}
	if waiting := slices.Collect(s.View().Displaced()); len(waiting) != 1 || waiting[0].Capture != "built" {
		t.Fatalf("the displaced sandboxes are %+v", waiting)
	}
	if apply(t, s, RunSandbox{VM: vm("x", 2), Run: Run{Host: "other", Epoch: 4}}); length(s.View().Displaced()) != 0 {
		t.Error("a sandbox that runs is still displaced")
	}
}

func TestARemovedHostStaysRemoved(t *testing.T) {
	s := withTemplate(t)
	apply(t, s, AddHost{Host{ID: "h", Hostname: "same"}}, AddHost{Host{ID: "h2", Hostname: "same"}}, add(sandbox("x", Running)))
	refuse(t, s, SetStanding{"same", Cordoned, at(1)}, rpc.Conflict)
	apply(t, s, SetStanding{"h", Removed, at(1)}, AddHost{Host{ID: "h"}}, SetStanding{"same", Draining, at(1)})
	refuse(t, s, SetStanding{"h", InService, at(1)}, rpc.NotFound)
	refuse(t, s, add(sandbox("y", Running)), ErrStale)
	refuse(t, s, RunSandbox{VM: vm("x", 1), Run: Run{Host: "h", Epoch: 2}}, ErrStale)
	if v := s.View(); !v.Members().Removed("h") || v.Members().Removed("h2") || length(v.Hosts().All()) != 1 {
		t.Errorf("the hosts are %v", slices.Collect(v.Hosts().All()))
	}
}
