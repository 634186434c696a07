package usage

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

// guest is changed only while the goroutines that read it are asleep.
type guest struct {
	cpu    func() time.Duration
	events []hostrpc.Event
	egress []hostrpc.EgressLine
	hung   bool
	asked  int
}

func (g *guest) CPUTime() (time.Duration, error) {
	if g.cpu == nil {
		return 0, nil
	}
	return g.cpu(), nil
}

func (g *guest) Activity(ctx context.Context, from uint64, _ time.Time) (agentapi.Activity, error) {
	if g.asked++; g.hung {
		<-ctx.Done()
		return agentapi.Activity{}, errors.New("no answer")
	}
	return agentapi.Activity{Events: g.events[from:], Next: uint64(len(g.events))}, nil
}

func (g *guest) EgressLog(context.Context) ([]hostrpc.EgressLine, error) { return g.egress, nil }

var vm = hostrpc.VM{Sandbox: "one", Epoch: 7}

func open(t *testing.T, path string) *Outbox {
	o := ensure.Value(Open(path, func(hostrpc.VM) bool { return true }, slog.New(slog.DiscardHandler)))
	t.Cleanup(o.Close)
	return o
}

func take(t *testing.T, o *Outbox, req hostrpc.ActivityRequest) []hostrpc.Activity {
	return ensure.Value(o.Take(t.Context(), req)).Items
}

func TestItemsLastUntilRaftHasThemAlsoAcrossACrash(t *testing.T) {
	path, cpu := filepath.Join(t.TempDir(), "activity"), time.Second
	g := &guest{cpu: func() time.Duration { return cpu }, egress: []hostrpc.EgressLine{{Name: "a.test", Count: 1}}}
	o := open(t, path)
	r := o.Track(vm, g)
	cpu, g.events = 3*time.Second, []hostrpc.Event{{At: time.Now(), PID: 5, Command: "first"}}
	r.Called()
	before := take(t, o, hostrpc.ActivityRequest{Fresh: []hostrpc.VM{vm}})
	if again := take(t, o, hostrpc.ActivityRequest{Fresh: []hostrpc.VM{vm}}); len(before) != 1 || len(again) != 1 || len(before[0].Egress) != 1 {
		t.Fatalf("the items are %+v, and then %+v", before, again)
	}

	// hostd dies, and the guest goes on.
	cpu, g.events = 4*time.Second, append(g.events, hostrpc.Event{At: time.Now(), PID: 5, Command: "first", OutOfMemory: true, Kills: 1})
	r = open(t, path).Track(vm, g)
	release := r.Settle()
	r.End()
	release()

	o = open(t, path)
	items := take(t, o, hostrpc.ActivityRequest{})
	want := hostrpc.Totals{CPUMillis: 3000, Commands: 1, OOMKills: 1, OOMCommand: "first"}
	if len(items) != 2 || items[0].Seq != before[0].Seq || items[1].Totals != want || !items[1].Final || items[1].Unread || len(items[1].Events) != 1 {
		t.Fatalf("after two restarts, the items are %+v", items)
	}
	if left := take(t, o, hostrpc.ActivityRequest{Recorded: items[0].Seq}); len(left) != 1 || len(o.checkpoints) != 0 {
		t.Errorf("%d items and %d checkpoints are left", len(left), len(o.checkpoints))
	}
}

func TestSpansSayWhenTheCPUWasUsedAndAnIdleGuestSleeps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// The guest is idle for a minute, then keeps a CPU busy for 30 s, and from the tenth minute on ticks over.
		began := time.Now()
		g := &guest{cpu: func() time.Duration {
			return min(max(time.Since(began)-time.Minute, 0), 30*time.Second) + max(time.Since(began)-10*time.Minute, 0)/100
		}}
		o := open(t, filepath.Join(t.TempDir(), "activity"))
		go o.Track(vm, g).Watch(t.Context())
		time.Sleep(time.Minute - time.Millisecond)
		if synctest.Wait(); g.asked > 0 || len(take(t, o, hostrpc.ActivityRequest{})) > 0 {
			t.Errorf("an idle guest was asked %d times, or has an item", g.asked)
		}
		time.Sleep(hostrpc.CPUInterval)
		items := take(t, o, hostrpc.ActivityRequest{})
		if len(items) != 1 || len(items[0].CPU) > maxSpans {
			t.Fatalf("the items are %+v", items)
		}
		for since, want := range map[time.Duration]float64{0: 30_000, 70 * time.Second: 20_000, 85 * time.Second: 5000, 2 * time.Minute: 0} {
			got := 0.0
			for _, span := range items[0].CPU {
				got += span.Since(began.Add(since))
			}
			if math.Abs(got-want) > 100 {
				t.Errorf("from %v on, the spans have %v ms, want %v", since, got, want)
			}
		}
		asked := g.asked
		time.Sleep(time.Hour)
		if synctest.Wait(); asked == 0 || g.asked > asked {
			t.Errorf("the guest was asked %d times for its work, and %d times after it", asked, g.asked-asked)
		}
	})
}

func TestAGuestCanNeitherFloodTheRecordsNorHoldUpItsEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, o := &guest{}, open(t, filepath.Join(t.TempDir(), "activity"))
		r := o.Track(vm, g)
		for range burstEvents + 10 {
			g.events = append(g.events, hostrpc.Event{Command: strings.Repeat("é", 1000)})
		}
		g.events = append(g.events, hostrpc.Event{OutOfMemory: true, Kills: 1, Command: "last"})
		r.Called()
		r.Settle()()
		g.hung = true
		r.Called()
		release := r.Settle()
		r.End()
		release()
		item := take(t, o, hostrpc.ActivityRequest{})[0]
		if last := item.Events[len(item.Events)-1]; item.Omitted != 10 || last.Command != "last" || len(item.Events[0].Command) > maxText || !item.Unread || item.Totals.Commands != burstEvents+10 {
			t.Errorf("the item omits %d events, ends with %+v, has %+v, and is unread: %v", item.Omitted, last, item.Totals, item.Unread)
		}
	})
}

func TestAVMThatEndedUnseenLeavesThePeriodThatIsUnknown(t *testing.T) {
	path, began := filepath.Join(t.TempDir(), "activity"), time.Now().UnixMilli()
	o := open(t, path)
	if o.Track(vm, &guest{}); ensure.Value(o.Take(t.Context(), hostrpc.ActivityRequest{})).Idle {
		t.Error("a host with a VM is idle")
	}
	// The machine crashes, and hostd starts twice.
	for range 2 {
		o = ensure.Value(Open(path, func(hostrpc.VM) bool { return false }, slog.New(slog.DiscardHandler)))
		t.Cleanup(o.Close)
	}
	reply := ensure.Value(o.Take(t.Context(), hostrpc.ActivityRequest{}))
	if items := reply.Items; len(items) != 1 || items[0].VM != vm || items[0].Final || items[0].Untold.From < began || items[0].Untold.To <= items[0].Untold.From || !reply.Idle {
		t.Errorf("the reply is %+v", reply)
	}
}

func TestAGuestThatIsKnownToHangDoesNotHoldUpItsPause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := &guest{hung: true}
		r := open(t, filepath.Join(t.TempDir(), "activity")).Track(vm, g)
		wantDelay := func(of string, want time.Duration) {
			began := time.Now()
			if r.SettleForPause()(); time.Since(began) != want {
				t.Errorf("the pause of %s waits for %v, want %v", of, time.Since(began), want)
			}
		}
		r.Called()
		r.Settle()()
		g.hung = false
		r.Settle()()
		g.hung = true
		r.Called()
		wantDelay("a guest that answered the last question", lastReadTimeout)
		wantDelay("one that did not", hungReadTimeout)

		go r.Watch(t.Context())
		time.Sleep(time.Minute)
		wantDelay("one that is being asked", hungReadTimeout)
	})
}
