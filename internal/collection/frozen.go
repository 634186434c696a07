package collection

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const pingInterval = 5 * time.Second

// ErrFrozen is the error of a call that UnlessFrozen has given up.
var ErrFrozen = rpc.Errorf(rpc.Unavailable, "its storage server has not answered for %v", hostTimeout)

// UnlessFrozen makes a call that may rightly take long, and gives it up once the host's storage server no longer answers
// pings. The host's reports cannot tell that, since hostd is another process.
func UnlessFrozen[Resp any](ctx context.Context, host rpc.Client, call func(context.Context) (Resp, error)) (Resp, error) {
	var pinging sync.WaitGroup
	ctx, cancel := context.WithCancelCause(ctx)
	silence := time.AfterFunc(hostTimeout, func() { cancel(ErrFrozen) })
	defer silence.Stop()
	defer pinging.Wait()
	defer cancel(nil)
	pinging.Go(func() {
		for await.Sleep(ctx, pingInterval) {
			if _, err := hostrpc.PingStorage.Call(ctx, host, rpc.Empty{}); err == nil {
				silence.Reset(hostTimeout)
			}
		}
	})
	resp, err := call(ctx)
	if err != nil && errors.Is(context.Cause(ctx), ErrFrozen) {
		err = ErrFrozen
	}
	return resp, err
}
