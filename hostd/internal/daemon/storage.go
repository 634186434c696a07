package daemon

import (
	"context"
	"log/slog"
	"sync/atomic"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// storageLink follows the storage server, which is a process of its own and can be restarted.
type storageLink struct {
	client rpc.Client
	config storageapi.Config
	logger *slog.Logger

	status atomic.Pointer[storageapi.Status] // nil while the server is down
}

// connect waits for the server and configures it.
func (l *storageLink) connect(ctx context.Context, final func(error) bool) (status storageapi.Status, err error) {
	err = retry(ctx, l.logger, "the storage server", final, func() error {
		if _, err := storageapi.Configure.Call(ctx, l.client, l.config); err != nil {
			return err
		}
		status, err = storageapi.Watch.Call(ctx, l.client, storageapi.WatchRequest{})
		return err
	})
	if err == nil {
		l.status.Store(&status)
	}
	return status, err
}

// watch calls changed with each new status, lost when the server dies and back when it has
// returned. It follows a successful connect, and returns when ctx ends.
func (l *storageLink) watch(ctx context.Context, changed func(storageapi.Status), lost, back func()) {
	for status := *l.status.Load(); ; {
		changed(status)
		next, err := storageapi.Watch.Call(ctx, l.client, storageapi.WatchRequest{Version: status.Version})
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			l.status.Store(nil)
			lost()
			l.logger.Error("lost the storage server, and with it every VM", "error", err)
			if next, err = l.connect(ctx, func(error) bool { return false }); err != nil {
				return
			}
			back()
		}
		status = next
		l.status.Store(&next)
	}
}
