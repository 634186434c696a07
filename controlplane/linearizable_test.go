package controlplane_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
	"github.com/warren-vm/warren/testkit/testsize"
)

// trial is three nodes and two hosts whose calls can be lost, with a template "web" that is restored.
type trial struct {
	*nodes
	hosts    map[string]*trialHost
	snapshot string
	values   atomic.Int64
	// lossy loses a share of all calls to hosts and of their replies, and deaf every Stop.
	lossy, deaf atomic.Bool
}

type trialHost struct {
	*simhost.Host
	cut atomic.Bool
}

// subject is a sandbox whose calls are recorded.
type subject struct {
	client.Sandbox
	verbs []verb
	history
}

func startTrial(t *testing.T, seed uint64, unfenced bool) *trial {
	n := startNodes(t, 3, func(cfg *controlplane.Config) { cfg.HostLease, cfg.HostLostAfter = 1500*time.Millisecond, time.Hour })
	check(t, n.RemoveHost(n.ctx, n.host.ID()))
	n.host.Down()
	tr := &trial{nodes: n, hosts: map[string]*trialHost{}}
	var mu sync.Mutex
	r := rand.New(rand.NewPCG(seed, 0))
	for range 2 {
		h := &trialHost{Host: n.join(simhost.Config{Unfenced: unfenced, ReportInterval: 100 * time.Millisecond})}
		tr.hosts[h.ID()] = h
		for _, method := range []string{string(hostrpc.Start), string(hostrpc.Capture), string(hostrpc.Update), string(hostrpc.Inspect), string(hostrpc.Stop)} {
			h.Intercept(method, func(_ context.Context, serve func()) error {
				mu.Lock()
				lost, onTheWayBack := r.IntN(6) == 0 && tr.lossy.Load(), r.IntN(2) == 0
				mu.Unlock()
				if h.cut.Load() || lost && !onTheWayBack || tr.deaf.Load() && method == string(hostrpc.Stop) {
					panic(http.ErrAbortHandler)
				}
				if serve(); lost {
					panic(http.ErrAbortHandler)
				}
				return nil
			})
		}
	}
	policy := must(n.CreateSnapshotPolicy(n.ctx, client.SnapshotPolicySpec{Name: "rules", Interval: "1s", KeepLast: 1, OnHostLoss: "restore"}))
	n.pool(client.PoolSpec{SnapshotPolicyID: policy.ID})
	source := n.create("base")
	n.write(source, initial)
	tr.snapshot = n.snapshot(source.ID, "").ID
	return tr
}

// subject returns a sandbox that has the initial value, and that every node knows as it is.
func (tr *trial) subject(template string, verbs ...verb) *subject {
	s := &subject{verbs: append(verbs, verbRead, verbWrite, verbRead, verbWrite)}
	eventually(tr.t, "a sandbox starts", func() bool {
		var err error
		s.Sandbox, err = tr.CreateSandbox(tr.ctx, client.CreateSandboxRequest{Template: template, TimeoutSeconds: 3600})
		return err == nil
	})
	// What happens before the first write has returned is of no concern.
	eventually(tr.t, "the sandbox takes a write", func() bool {
		s.began = time.Now()
		return tr.sendGuest(s.Sandbox, http.MethodPut, initial).status == http.StatusOK
	})
	return s
}

// request returns a status of 0 if there is no reply in time.
func (tr *trial) request(m *member, patience time.Duration, s *subject, method, path, body string) (int, string) {
	ctx, cancel := context.WithTimeout(tr.ctx, patience)
	defer cancel()
	req := must(http.NewRequestWithContext(ctx, method, m.endpoint+path, strings.NewReader(body)))
	if req.Header.Set("X-API-Key", tr.key); path == "/" {
		_, req.Header = tr.Gateway(s.Sandbox, client.AgentPort)
	}
	res, err := tr.http.Do(req)
	if err != nil {
		return 0, ""
	}
	defer res.Body.Close()
	reply, err := io.ReadAll(res.Body)
	if err != nil {
		return 0, ""
	}
	return res.StatusCode, string(reply)
}

// do makes one call through the node, and records it.
func (tr *trial) do(m *member, patience time.Duration, s *subject, v verb) event {
	e, method, path, body := event{verb: v, outcome: unknown}, http.MethodPost, "/warren/v1/sandboxes/"+s.ID, ""
	switch v {
	case verbRead:
		method, path = http.MethodGet, "/"
	case verbWrite:
		e.value = fmt.Sprint("v", tr.values.Add(1))
		method, path, body = http.MethodPut, "/", e.value
	case verbGet:
		method = http.MethodGet
	case verbDelete:
		method = http.MethodDelete
	case verbRollback:
		path, body = path+"/rollback", `{"snapshot":"`+tr.snapshot+`"}`
	default:
		path += "/" + string(v)
	}
	called := time.Now()
	switch status, reply := tr.request(m, patience, s, method, path, body); {
	case status == http.StatusOK && path == "/":
		var g simhost.Guest
		response{body: reply}.into(&g)
		e.outcome, e.value, e.epoch = succeeded, g.Memory, g.Epoch
	case status/100 == 2:
		var sb client.Sandbox
		_ = json.Unmarshal([]byte(reply), &sb) // a delete has no body
		if e.outcome = succeeded; sb.Restored != nil {
			s.told(sb.Restored.Count, sb.Restored.At)
		}
		// One that Warren has paused by itself keeps its deadline, and runs as far as callers can tell.
		if v == verbGet && sb.State == client.SandboxEnded {
			e.outcome = sawGone
		} else if v == verbGet && sb.Deadline.IsZero() {
			e.outcome = sawPaused
		}
	case (status == http.StatusConflict || status == http.StatusBadGateway) && strings.Contains(reply, "is paused"):
		e.outcome = sawPaused
	case status == http.StatusNotFound, status == http.StatusBadGateway:
		e.outcome = sawGone
	}
	s.add(called, e)
	return e
}

// insist repeats a call until it has an answer.
func (tr *trial) insist(m *member, s *subject, v verb) (e event) {
	eventually(tr.t, "there is an answer to "+string(v), func() bool {
		e = tr.do(m, time.Minute, s, v)
		return e.outcome != unknown
	})
	return e
}

// strand cuts off a follower, whose gateway goes on sending the sandbox's traffic to its present VM.
// Once replace has returned, it uses the sandbox through the leader and then through that follower.
func (tr *trial) strand(s *subject, replace func(leader *member, host *trialHost) (undo func())) {
	leader, stale := tr.leader(), tr.followers()[0]
	rest := 50 * time.Millisecond
	// A follower that can answer alone has the sandbox in its replica.
	eventually(tr.t, "a follower that is cut off reaches the sandbox", func() bool {
		if tr.isolate(stale); tr.do(stale, time.Second, s, verbRead).outcome == succeeded {
			return true
		}
		tr.heal(stale)
		// Raft retries a follower more rarely after each failure, so it gets longer to catch up.
		time.Sleep(rest)
		rest *= 2
		leader = tr.leader()
		stale = tr.followers()[0]
		return false
	})
	defer tr.heal(stale)
	defer replace(leader, tr.hosts[must(tr.clientOf(leader).Sandbox(tr.ctx, s.ID)).Host])()
	tr.insist(leader, s, verbWrite)
	tr.do(stale, 2*time.Second, s, verbRead)
}

// loseHost partitions the sandbox's host from the leader, until the sandbox is restored.
func (tr *trial) loseHost(s *subject) {
	tr.strand(s, func(leader *member, h *trialHost) func() {
		before := tr.insist(leader, s, verbRead).epoch
		h.Mute(true)
		h.cut.Store(true)
		eventually(tr.t, "the sandbox is restored", func() bool { return tr.do(leader, time.Second, s, verbRead).epoch > before })
		return func() { h.cut.Store(false); h.Mute(false) }
	})
}

// loseStop rolls the sandbox back, while its host never hears that the old VM is to stop.
func (tr *trial) loseStop(s *subject) {
	tr.strand(s, func(leader *member, _ *trialHost) func() {
		tr.deaf.Store(true)
		tr.insist(leader, s, verbRollback)
		return func() { tr.deaf.Store(false) }
	})
}

func (tr *trial) isolateLeader(*subject) {
	old := tr.leader()
	tr.isolate(old)
	tr.leader()
	tr.heal(old)
}

func (tr *trial) crashLeader(*subject) {
	old := tr.leader()
	tr.crash(old)
	tr.leader()
	tr.startNode(old)
}

func (tr *trial) drainHost(s *subject) {
	host := tr.get(s.ID).Host
	eventually(tr.t, "the sandbox has left its host", func() bool {
		_, _ = tr.DrainHost(tr.ctx, host)
		sb, err := tr.Sandbox(tr.ctx, s.ID)
		return err == nil && sb.Host != host
	})
	eventually(tr.t, "the host is back in service", func() bool { return errOf(tr.UncordonHost(tr.ctx, host)) == nil })
}

// verdict checks a history, after asking the sandbox whether it was restored.
func (tr *trial) verdict(s *subject) porcupine.CheckResult {
	tr.insist(tr.leader(), s, verbGet)
	return s.check()
}

// round has callers use new sandboxes through all nodes while the fault lasts.
func (tr *trial) round(r *rand.Rand, fault func(*subject)) (all []*subject) {
	// Those that can be restored are not deleted, or they could not tell of it in the end.
	lifecycle := []verb{verbGet, verbPause, verbResume, verbResume, verbRollback}
	all = []*subject{tr.subject("web", verbGet), tr.subject("web", lifecycle...), tr.subject("base", lifecycle...), tr.subject("base", lifecycle...)}
	doomed := all[len(all)-1]
	tr.lossy.Store(true)
	defer tr.lossy.Store(false)

	var over atomic.Bool
	var callers sync.WaitGroup
	defer callers.Wait()
	defer over.Store(true)
	members := slices.Clone(tr.all)
	for range 6 {
		r := rand.New(rand.NewPCG(r.Uint64(), 0))
		callers.Go(func() {
			for calls := 0; calls < 40 || !over.Load(); calls++ {
				s, up := all[r.IntN(len(all))], tr.up()
				m, v := members[r.IntN(len(members))], s.verbs[r.IntN(len(s.verbs))]
				if s == doomed && r.IntN(25) == 0 {
					v = verbDelete
				}
				// Changes that nobody answers stay open for ever, and each doubles the search.
				if v != verbRead && v != verbWrite && s.openChanges() >= 10 {
					v = verbGet
				}
				if !slices.Contains(up, m) && v != verbRead && v != verbWrite && r.IntN(8) > 0 {
					m = up[r.IntN(len(up))]
				}
				patience := 5 * time.Second
				if !slices.Contains(up, m) {
					patience = 100 * time.Millisecond
				}
				tr.do(m, patience, s, v)
				time.Sleep(time.Duration(r.IntN(10+calls/4)) * time.Millisecond)
			}
		})
	}
	fault(all[0])
	return all
}

func TestHistoriesUnderFaultsAreLinearizable(t *testing.T) {
	seeds := testsize.Pick[uint64](1, 4)
	t.Parallel()
	for seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			tr, r := startTrial(t, seed, false), rand.New(rand.NewPCG(seed, 1))
			faults := []func(*subject){tr.loseHost, tr.loseStop, tr.isolateLeader, tr.crashLeader, tr.drainHost}
			outcomes, restores := map[outcome]int{}, 0
			for _, i := range r.Perm(len(faults)) {
				for _, s := range tr.round(r, faults[i]) {
					if got := tr.verdict(s); got != porcupine.Ok {
						t.Fatalf("under fault %d the history of %s is %s:\n%s", i, s.ID, got, &s.history)
					}
					for _, op := range s.ops {
						outcomes[op.Input.(event).outcome]++
					}
					restores += s.restores
					_ = tr.DeleteSandbox(tr.ctx, s.ID)
				}
			}
			if t.Logf("outcomes: %v; restores: %d", outcomes, restores); outcomes[sawPaused] == 0 || restores == 0 {
				t.Error("the histories are too tame to show anything")
			}
		})
	}
}

func TestHistoriesAreNotLinearizableWithoutFencing(t *testing.T) {
	tr := startTrial(t, 0, true)
	for template, fault := range map[string]func(*subject){"web": tr.loseHost, "base": tr.loseStop} {
		s := tr.subject(template)
		if fault(s); tr.verdict(s) != porcupine.Illegal {
			t.Errorf("the check passes a sandbox of %s that was reachable twice:\n%s", template, &s.history)
		}
	}
}
