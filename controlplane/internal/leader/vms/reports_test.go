package vms

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestTheLeaderKnowsAHostsVMsWhateverBecomesOfItsReports(t *testing.T) {
	r, limits := rand.New(rand.NewPCG(1, 2)), []time.Duration{5}
	newLeader := func() *hostVMs { return &hostVMs{idleLimits: map[time.Duration]int{limits[0]: 1}} }
	reporter, h, has := &hostrpc.Reporter{}, newLeader(), map[hostrpc.VM]hostrpc.VMStatus{}
	var late []hostrpc.Report
	var changesTaken int
	deliver := func(report hostrpc.Report) bool {
		ok := h.follows(report)
		if ok {
			h.take(report, func(hostrpc.VM) {})
		}
		return ok
	}
	for step := range 5000 {
		for range r.IntN(4) {
			vm := hostrpc.VMStatus{VM: hostrpc.VM{Sandbox: "a", Epoch: r.Uint64N(12)}, IdleFor: time.Duration(r.IntN(10)), Lease: time.Duration(r.IntN(2))}
			if r.IntN(5) == 0 {
				vm.End = &hostrpc.End{Cause: hostrpc.Paused}
			}
			if has[vm.VM] = vm; r.IntN(3) == 0 {
				delete(has, vm.VM)
			}
		}
		all := hostrpc.Report{VMs: slices.Collect(maps.Values(has))}
		report, answer := reporter.Changes(all)
		if report.LiveVMs() != all.LiveVMs() {
			t.Fatalf("step %d: %+v counts %d VMs, want %d", step, report, report.LiveVMs(), all.LiveVMs())
		}
		switch fate := r.IntN(30); {
		case fate == 0:
			h = newLeader()
		case fate == 1:
			reporter = &hostrpc.Reporter{}
		case fate < 6:
			late = append(late, report)
		case fate < 10 && len(late) > 0:
			i := r.IntN(len(late))
			deliver(late[i])
			late = slices.Delete(late, i, i+1)
		case !deliver(report):
			if answer(&hostrpc.ReportReply{}); report.Since == 0 {
				t.Fatalf("step %d: a new and whole list was refused", step)
			}
		default:
			leased := 0
			for id, vm := range has {
				if h.vms[id] == nil || !h.vms[id].Same(vm, limits) && report.Since > 0 {
					t.Fatalf("step %d: the leader knows %+v, and the host has %+v", step, h.vms[id], vm)
				} else if vm.Leased() {
					leased++
				}
			}
			if len(h.vms) != len(has) || h.leased != leased {
				t.Fatalf("step %d: the leader knows %d VMs and %d leases, want %d and %d", step, len(h.vms), h.leased, len(has), leased)
			}
			if changesTaken += int(min(report.Since, 1)); fate < 25 { // or else the reply is lost
				answer(&hostrpc.ReportReply{Taken: report.Number, IdleLimits: limits})
			}
		}
	}
	if changesTaken < 2000 {
		t.Errorf("only %d reports of changes were taken", changesTaken)
	}
}

type directLog struct{ *state.Store }

func (directLog) Barrier() error { return nil }

// leasedHost is a host whose sandboxes, which an earlier leader started, are under a policy with leases.
type leasedHost struct {
	store    *state.Store
	all      []hostrpc.VMStatus
	reporter hostrpc.Reporter
}

func newLeasedHost(tb testing.TB, sandboxes int) *leasedHost {
	h := &leasedHost{store: state.NewStore()}
	for _, c := range []state.Command{
		state.AddTemplate{Template: state.Template{ID: "t", Team: "a", Name: "web", Attempt: state.Build{ID: "b"}}},
		state.FinishBuild{TemplateID: "t", BuildID: "b", Capture: state.Capture{ID: "built"}, At: term.Now()},
		state.PutPolicy{Policy: state.Policy{ID: "r", Team: "a", Name: "r", PauseAfterIdle: "1h", OnHostLoss: state.OnHostLossRestore}},
		state.PutPool{Pool: state.Pool{ID: "p", Team: "a", Name: "p", TemplateID: "t", PolicyID: "r"}},
	} {
		ensure.NoError(tb, h.store.Apply(c))
	}
	for i := range sandboxes {
		sb := state.Sandbox{
			ID: fmt.Sprintf("i%019d", i), Team: "a", Phase: state.Running, Capture: "built",
			Run: state.Run{Host: "h", Epoch: 1, Lease: term.DefaultLease}, Origin: state.Origin{TemplateID: "t", Lineage: state.Lineage{{Template: "t"}}},
		}
		ensure.NoError(tb, h.store.Apply(state.AddSandboxes{Sandboxes: []state.Sandbox{sb}}))
		h.all = append(h.all, hostrpc.VMStatus{VM: sb.VM(), Lease: sb.Lease, Digest: SettingsOf(h.store.View(), sb).Digest()})
	}
	return h
}

func (h *leasedHost) report(o *Owner) hostrpc.ReportReply {
	report, answer := h.reporter.Changes(hostrpc.Report{VMs: h.all})
	reply := ensure.Value(o.Reconcile("h", report))
	answer(&reply)
	return reply
}

// elect returns a leader that has compared all the host's VMs. It can call no host, and starts no more jobs.
func (h *leasedHost) elect(tb testing.TB) *Owner {
	ctx, cancel := context.WithCancel(tb.Context())
	defer cancel()
	hosts := fleet.New(func(string) *tls.Config { return &tls.Config{} })
	hosts.Sever("h")
	t, o := term.New(ctx, 2, term.Config{Fleet: hosts, Store: h.store, Log: directLog{h.store}, Logger: slog.New(slog.DiscardHandler)}), New(h.store.View())
	o.Bind(&t)
	for h.report(&o).Taken == 0 {
		continue
	}
	t.Jobs.Wait()
	return &o
}

func TestAReportCostsWhatHasChanged(t *testing.T) {
	h := newLeasedHost(t, 300)
	o := h.elect(t)
	var reply hostrpc.ReportReply
	if reads := h.store.CountReads(func() { reply = h.report(o) }); reads > 0 || len(reply.Renewed) != 300 || !slices.Equal(reply.IdleLimits, []time.Duration{time.Hour}) {
		t.Errorf("with no change, a report read %d records, renewed %d leases and got the limits %v", reads, len(reply.Renewed), reply.IdleLimits)
	}
	deleted, revoked := h.all[7].VM, h.all[8].VM
	ensure.NoError(t, h.store.Apply(state.DeleteSandbox{Team: "a", ID: deleted.Sandbox, At: term.Now()}))
	o.leases.revoked[revoked] = true
	for range 2 {
		reads := h.store.CountReads(func() { reply = h.report(o) })
		if reads > 10 || len(reply.Renewed) != 298 || slices.Contains(reply.Renewed, deleted) || slices.Contains(reply.Renewed, revoked) {
			t.Errorf("after a delete, a report read %d records, and did not renew %v", reads, reply.Unwanted)
		}
	}
	if reply = h.report(h.elect(t)); !slices.Equal(reply.Unwanted, []hostrpc.VM{deleted}) {
		t.Errorf("the next leader does not want %v", reply.Unwanted)
	}
}

// BenchmarkLearningAHost is what a new leader does for a host with 800 sandboxes, once it has the report.
func BenchmarkLearningAHost(b *testing.B) {
	h := newLeasedHost(b, 800)
	for b.Loop() {
		h.elect(b)
	}
}
