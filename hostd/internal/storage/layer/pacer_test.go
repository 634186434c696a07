package layer

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestBackgroundWorkGetsTheFreeCoresAndAtLeastItsShare(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		cores, others, workers int
		requests, hurried      bool
		want                   float64 // cores
	}{
		"a busy host with cores to spare": {cores: 64, others: 30, workers: 32, requests: true, want: 32},
		"too few to spare":                {cores: 64, others: 40, workers: 32, requests: true, want: 24},
		"none to spare":                   {cores: 64, others: 200, workers: 32, requests: true, want: 16},
		"fewer workers than the share":    {cores: 64, others: 200, workers: 3, requests: true, want: 3},
		"a small host":                    {cores: 2, others: 3, workers: 2, requests: true, want: 0.5},
		"no requests":                     {cores: 2, others: 3, workers: 2, want: 2},
		"someone waits for the work":      {cores: 2, others: 3, workers: 2, requests: true, hurried: true, want: 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { // so the times below are exact
				const piece, length = 100 * time.Microsecond, 25 * roundTime
				var working, pieces atomic.Int32
				p := &Pacer{load: func() (int, int) { return c.others + max(1, int(working.Load())), c.cores }}
				if c.hurried {
					defer p.Hurry()()
				}
				ctx, cancel := context.WithTimeout(t.Context(), length)
				defer cancel()
				var workers sync.WaitGroup
				for i := range c.workers {
					workers.Go(func() {
						time.Sleep(time.Duration(i)) // so that no two act at the same moment
						for p.Yield(ctx) == nil {
							if c.requests {
								p.Foreground()
							}
							working.Add(1)
							time.Sleep(piece)
							working.Add(-1)
							pieces.Add(1)
						}
					})
				}
				workers.Wait()
				// The first round is free, and each count costs a little.
				got := float64(pieces.Load()) * float64(piece) / float64(length)
				if math.Abs(got-c.want) > 0.15*c.want {
					t.Errorf("the work got %.2f cores, want %v", got, c.want)
				}
			})
		})
	}
}

func TestRunnableThreadsAreTheFourthFieldOfTheLoad(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]int{"1.40 1.36 0.92 57/1560 27588\n": 57, "": math.MaxInt32} {
		if got := runnableThreads(text); got != want {
			t.Errorf("%q: got %d, want %d", text, got, want)
		}
	}
}
