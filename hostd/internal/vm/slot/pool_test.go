package slot

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

// makeTime is how long the fake takes to make a slot, on the tests' own clock.
const makeTime = 10 * time.Millisecond

var (
	template = Load{Capture: "template"}
	paused   = Load{Capture: "paused"}
	errFake  = errors.New("refused by the test")
)

// fakeMaker makes slots that are nothing but an entry in a map.
type fakeMaker struct {
	t *testing.T

	mu                 sync.Mutex
	live               map[*Slot]string // to the capture that it is filled with
	begun              int
	making, mostAtOnce int
	failMake, failFill bool
}

func (m *fakeMaker) locked(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f()
}

func (m *fakeMaker) Make(context.Context) (*Slot, error) {
	m.locked(func() {
		m.begun++
		m.making++
		m.mostAtOnce = max(m.mostAtOnce, m.making)
	})
	time.Sleep(makeTime)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.making--
	if m.failMake {
		return nil, errFake
	}
	s := &Slot{}
	m.live[s] = ""
	return s, nil
}

func (m *fakeMaker) makeOther(ctx context.Context, _ hostrpc.Class) (*Slot, error) {
	return m.Make(ctx)
}

func (m *fakeMaker) Fill(_ context.Context, s *Slot, l Load) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if capture, ok := m.live[s]; !ok || capture != "" {
		m.t.Errorf("filled a slot that is gone, or has %q", capture)
	}
	if m.failFill {
		return errFake
	}
	m.live[s] = l.Capture
	return nil
}

func (m *fakeMaker) Destroy(s *Slot) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, ok := m.live[s]; !ok {
		m.t.Error("destroyed a slot twice")
	}
	delete(m.live, s)
}

type rig struct {
	*Pool
	*fakeMaker
}

// counts is the number of slots for each capture, and of empty ones for "".
type counts map[string]int

// withPool runs a pool for a host of 16 cores, which may add 64 slots and make 4 at once. No slot
// may outlive the pool.
func withPool(t *testing.T, spare, resumes int, test func(*testing.T, rig)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		m := &fakeMaker{t: t, live: map[*Slot]string{}}
		r := rig{newPool(m, slog.New(slog.DiscardHandler), hostSize{16, 64 << 30, 32768}.limits(spare, resumes)), m}
		ctx, stop := context.WithCancel(t.Context())
		var running sync.WaitGroup
		running.Go(func() { r.Run(ctx) })
		time.Sleep(time.Second)
		test(t, r)
		stop()
		running.Wait()
		r.Close()
		r.wantNow("after Close", counts{})
	})
}

func (r rig) wantNow(when string, want counts) {
	r.t.Helper()
	got := counts{}
	r.locked(func() {
		for _, capture := range r.live {
			got[capture]++
		}
	})
	if !maps.Equal(got, want) {
		r.t.Errorf("%s the slots are %v, want %v", when, got, want)
	}
}

// want lets the pool finish its work first.
func (r rig) want(when string, want counts) {
	r.t.Helper()
	time.Sleep(time.Second)
	r.wantNow(when, want)
}

// burst takes slots all at once and releases them. It returns how many starts had to wait for one.
func (r rig) burst(n int, l Load, shared bool) (waited int) {
	var starts sync.WaitGroup
	began := time.Now()
	for range n {
		starts.Go(func() {
			s := ensure.Value(r.Take(r.t.Context(), l, shared))
			r.locked(func() {
				if r.live[s] != l.Capture {
					r.t.Errorf("a start of %q got a slot with %q", l.Capture, r.live[s])
				}
				if time.Since(began) > 0 {
					waited++
				}
			})
			r.Release(s)
		})
	}
	starts.Wait()
	return waited
}

// useTemplate makes the template one that has been in use for a while.
func (r rig) useTemplate() {
	r.burst(1, template, true)
	time.Sleep(forkTime)
}

func TestLimitsFollowTheMachine(t *testing.T) {
	t.Parallel()
	for size, want := range map[hostSize]limits{
		{2, 24 << 30, 32768}:    {spare: 4, extra: 8, captures: 8, resumes: 16, parallel: 1},
		{192, 768 << 30, 32768}: {spare: 48, extra: 768, captures: 48, resumes: 384, parallel: 48},
		{64, 8 << 30, 32768}:    {spare: 4, extra: 16, captures: 8, resumes: 16, parallel: 16},
		{64, 256 << 30, 128}:    {spare: 4, extra: 16, captures: 8, resumes: 16, parallel: 16},
	} {
		if got := size.limits(Auto, Auto); got != want {
			t.Errorf("%+v: got %+v, want %+v", size, got, want)
		}
	}
}

func TestASecondBurstFindsItsSlotsReady(t *testing.T) {
	withPool(t, Auto, Auto, func(t *testing.T, r rig) {
		r.want("at first", counts{"": 4})
		if waited := r.burst(20, paused, false); waited != 16 {
			t.Errorf("%d starts of the first burst waited", waited)
		}
		r.want("after a burst", counts{"": 20})
		if waited := r.burst(20, paused, false); waited != 0 {
			t.Errorf("%d starts of the second burst waited", waited)
		}
		r.want("after the same burst again", counts{"": 20})
	})
}

func TestSlotsAreMadeInParallelUpToTheLimit(t *testing.T) {
	withPool(t, 40, 0, func(t *testing.T, r rig) {
		r.want("at first", counts{"": 40})
		r.locked(func() {
			if r.mostAtOnce != 4 || r.begun != 40 {
				t.Errorf("%d slots were made, up to %d at once", r.begun, r.mostAtOnce)
			}
		})
	})
}

func TestATemplatesSlotsFollowItsDemand(t *testing.T) {
	withPool(t, Auto, Auto, func(t *testing.T, r rig) {
		r.useTemplate()
		r.want("after one start", counts{"": 4, "template": 2})
		r.burst(30, template, true)
		r.want("after a burst", counts{"": 4, "template": 30})
		for range 20 {
			if waited := r.burst(10, template, true); waited != 0 {
				t.Errorf("%d starts of a smaller burst waited", waited)
			}
			time.Sleep(reviewInterval / 4)
		}
		r.want("after smaller bursts", counts{"": 4, "template": 10})
		time.Sleep(2 * reviewInterval)
		r.want("after the demand has ended", counts{"": 4, "template": 2})
		time.Sleep(waitingIdleLimit)
		r.want("after a long rest", counts{"": 4})
	})
}

func TestAForkAddsOnlyEmptySlots(t *testing.T) {
	withPool(t, Auto, Auto, func(_ *testing.T, r rig) {
		r.burst(16, Load{Capture: "fork"}, true)
		r.want("after a fork", counts{"": 16, "fork": 2})
		time.Sleep(2 * reviewInterval)
		r.want("later", counts{"": 4, "fork": 2})
	})
}

func TestDemandAddsNoMoreThanTheMachineAllows(t *testing.T) {
	withPool(t, Auto, Auto, func(_ *testing.T, r rig) {
		r.useTemplate()
		r.burst(42, template, true)
		r.want("after one burst", counts{"": 4, "template": 42})
		r.burst(500, paused, false)
		r.want("after a larger one", counts{"": 4 + 24, "template": 42})
	})
}

func TestGivenNumbersAreKeptWhateverTheDemand(t *testing.T) {
	for name, c := range map[string]struct {
		slots int
		want  counts
	}{"none": {0, counts{}}, "one": {1, counts{"": 1, "paused": 1}}} {
		t.Run(name, func(t *testing.T) {
			withPool(t, c.slots, c.slots, func(_ *testing.T, r rig) {
				r.burst(20, template, false)
				r.Expect(paused)
				r.Expect(Load{Capture: "another"})
				r.want("after a burst and two pauses", c.want)
			})
		})
	}
}

func TestShedGivesBackAllThatDemandAdded(t *testing.T) {
	withPool(t, Auto, Auto, func(_ *testing.T, r rig) {
		r.useTemplate()
		r.burst(10, template, true)
		time.Sleep(time.Second)
		r.burst(10, paused, false)
		r.Expect(paused)
		r.want("before", counts{"": 10, "template": 10, "paused": 1})
		r.DropExpected()
		r.wantNow("after FreeMemoryExpected", counts{"": 10, "template": 10})
		r.Expect(paused)
		time.Sleep(time.Second)
		r.FreeMemory()
		r.wantNow("after FreeMemory", counts{"": 4, "template": 2})
		r.burst(10, template, true)
		r.want("while memory is short", counts{"": 4, "template": 2})
		time.Sleep(noGrowthTime)
		r.burst(10, template, true)
		r.want("once it is not", counts{"": 4, "template": 10})
	})
}

func TestSteadyStartsDoNotPutTheRefillOff(t *testing.T) {
	withPool(t, 40, 0, func(_ *testing.T, r rig) {
		for range 2 {
			r.burst(1, paused, false)
			time.Sleep(refillDelay * 2 / 5)
		}
		r.wantNow("while the first guest may be starting", counts{"": 38})
		r.burst(1, paused, false)
		time.Sleep(refillDelay * 2 / 5)
		r.wantNow("after the delay", counts{"": 40})
	})
}

func TestAResumeWaitsForTheSlotThatIsBeingMadeForIt(t *testing.T) {
	withPool(t, 0, 1, func(t *testing.T, r rig) {
		r.Expect(paused)
		synctest.Wait()
		r.burst(1, paused, false)
		r.want("after the resume", counts{})
		r.locked(func() {
			if r.begun != 1 {
				t.Errorf("%d slots were made", r.begun)
			}
		})
		r.Expect(paused)
		r.want("after another pause", counts{"paused": 1})
		time.Sleep(expectTime)
		r.want("when no resume has come", counts{})
	})
}

func TestSlotsThatAreUnwantedWhileBeingMadeAreDestroyed(t *testing.T) {
	withPool(t, 0, 1, func(_ *testing.T, r rig) {
		for name, drop := range map[string]func(){"Forget": func() { r.Forget([]string{"paused"}) }, "Flush": r.Flush, "FreeMemory": r.FreeMemory} {
			r.Expect(paused)
			synctest.Wait()
			drop()
			r.want("after "+name, counts{})
		}
	})
}

func TestTheLeastRecentlyUsedCaptureLosesItsSlots(t *testing.T) {
	withPool(t, 0, 0, func(t *testing.T, r rig) {
		for _, capture := range "abcdefghai" {
			r.burst(1, Load{Capture: string(capture)}, true)
		}
		if got, want := r.Waiting(), []string{"c", "d", "e", "f", "g", "h", "a", "i"}; !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
		r.want("then", counts{"c": 2, "d": 2, "e": 2, "f": 2, "g": 2, "h": 2, "a": 2, "i": 2})
	})
}

func TestFailuresNeitherSpinNorStopTheRefill(t *testing.T) {
	withPool(t, 4, 1, func(t *testing.T, r rig) {
		r.locked(func() { r.failFill = true })
		r.Expect(paused)
		_, err := r.Take(t.Context(), template, true)
		ensure.Error(t, err, errFake, "")
		r.want("when no slot can be filled", counts{"": 4})
		if waiting := r.Waiting(); len(waiting) > 0 {
			t.Errorf("slots are still kept for %v", waiting)
		}

		r.locked(func() { r.failMake, r.begun = true, 0 })
		r.Flush()
		r.Refill()
		r.want("when no slot can be made", counts{})
		r.locked(func() {
			if r.failMake = false; r.begun != 4 {
				t.Errorf("%d slots were tried", r.begun)
			}
		})
		time.Sleep(reviewInterval)
		r.want("once they can", counts{"": 4})
	})
}
