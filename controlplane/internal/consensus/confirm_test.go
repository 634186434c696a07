package consensus

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// flaky is the follower that a leader needs, since its other one never answers.
type flaky struct {
	// failures is how many heartbeats it has yet to fail.
	failures, asked atomic.Int64
}

// lead must run in a bubble, whose clock moves only while every goroutine waits.
func (f *flaky) lead(t *testing.T) *term {
	return &term{
		ctx: t.Context(), self: "leader", probes: map[string]*probe{}, current: func() bool { return true },
		members: func() []Member {
			return []Member{{ID: "leader", Voter: true}, {ID: "flaky", Voter: true}, {ID: "silent", Voter: true}}
		},
		heartbeat: func(m Member) bool {
			if m.ID == "silent" {
				<-t.Context().Done()
				return false
			}
			f.asked.Add(1)
			return f.failures.Add(-1) < 0
		},
	}
}

func wantConfirmedAtOnce(t *testing.T, leader *term) {
	t.Helper()
	began := time.Now()
	if err := leader.confirm(t.Context()); err != nil || time.Since(began) > 0 {
		t.Errorf("got %v after a rest of %s", err, time.Since(began))
	}
}

func TestAReadDoesNotRestAfterStaleConnections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var f flaky
		f.failures.Store(pooledConnections)
		wantConfirmedAtOnce(t, f.lead(t))
	})
}

func TestAReadDoesNotWaitOutTheRestOfAnEarlierOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var f flaky
		f.failures.Store(1000)
		leader := f.lead(t)
		ctx, cancel := context.WithTimeout(t.Context(), 10*probeRetryDelay+probeRetryDelay/2)
		defer cancel()
		if err := leader.confirm(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("without a majority: %v", err)
		}
		if got, want := f.asked.Load(), int64(pooledConnections+1+10); got != want {
			t.Errorf("one read sent %d heartbeats to a failing member, want %d", got, want)
		}
		f.failures.Store(0)
		wantConfirmedAtOnce(t, leader)
	})
}

func TestUnhurriedCallersShareHeartbeatsThatAreSentAfterTheyCame(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var f flaky
		var wg sync.WaitGroup
		leader := f.lead(t)
		for range 100 {
			wg.Go(func() {
				came, before := time.Now(), f.asked.Load()
				if err := leader.confirm(Unhurried(t.Context())); err != nil || f.asked.Load() == before || time.Since(came) > roundInterval {
					t.Errorf("got %v after %s and %d heartbeats", err, time.Since(came), f.asked.Load()-before)
				}
			})
			time.Sleep(roundInterval/10 + time.Nanosecond)
		}
		wantConfirmedAtOnce(t, leader)
		if wg.Wait(); f.asked.Load() > 12 {
			t.Errorf("%d heartbeats were sent in 10 intervals", f.asked.Load())
		}
	})
}
