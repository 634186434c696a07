package daemon

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// isFinal reports whether an error at start-up comes from the configuration, so that retrying cannot help.
func isFinal(err error) bool {
	return errors.Is(err, rpc.Denied) || errors.Is(err, rpc.Invalid) || errors.Is(err, rpc.Conflict)
}

// retry calls f until it succeeds, final accepts its error, or ctx ends. It waits for a peer that
// may start later than hostd, and says so once the wait grows long.
func retry(ctx context.Context, logger *slog.Logger, peer string, final func(error) bool, f func() error) error {
	const logEvery = 30 * time.Second
	nextLog := time.Now().Add(2 * time.Second)
	for delay := 10 * time.Millisecond; ; delay = min(2*delay, 500*time.Millisecond) {
		err := f()
		if err == nil || final(err) {
			return err
		}
		if time.Now().After(nextLog) {
			logger.Warn("waiting for "+peer, "error", err)
			nextLog = time.Now().Add(logEvery)
		}
		if !await.Sleep(ctx, delay) {
			return context.Cause(ctx)
		}
	}
}
