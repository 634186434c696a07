package term

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"
)

func TestAFailureSeldomLooksAtTheOthers(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel() // so that backOff does not sleep
	js, err := newJobs(ctx, slog.New(slog.DiscardHandler)), errors.New("no")
	js.backOff("again", err)
	longAgo := time.Now().Add(-2 * failureKeptFor)
	js.failures["old"], js.failures["forgiven"] = failure{lastBackoff, longAgo}, failure{lastBackoff, longAgo}
	js.backOff("again", err)
	js.backOff("forgiven", err)
	if _, kept := js.failures["old"]; !kept {
		t.Error("a failure swept the others, so soon after the last sweep")
	}
	if again, forgiven := js.failures["again"].backoff, js.failures["forgiven"].backoff; again != 2*firstBackoff || forgiven != firstBackoff {
		t.Errorf("the wait is %v after a recent failure, and %v after an old one", again, forgiven)
	}
	js.swept = longAgo
	if js.backOff("again", err); len(js.failures) != 2 {
		t.Errorf("a sweep left %v", js.failures)
	}
}

func TestAFullGroupStartsNoJobAndHoldsUpNoOther(t *testing.T) {
	js, finish := newJobs(t.Context(), slog.New(slog.DiscardHandler)), make(chan struct{})
	var ran []string
	var mu sync.Mutex
	start := func(group, name string) {
		js.StartInGroup(group, 2, name, func() error {
			<-finish
			mu.Lock()
			defer mu.Unlock()
			ran = append(ran, name)
			return nil
		})
	}
	for _, name := range []string{"a", "a", "b", "refused"} {
		start("one", name)
	}
	start("other", "c")
	close(finish)
	js.Wait()
	start("one", "d")
	js.Wait()
	if slices.Sort(ran); !slices.Equal(ran, []string{"a", "b", "c", "d"}) || len(js.groups) > 0 {
		t.Errorf("the jobs %v ran, and the groups %v are left", ran, js.groups)
	}
}
