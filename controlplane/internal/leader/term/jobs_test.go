package term

import (
	"context"
	"errors"
	"log/slog"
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
