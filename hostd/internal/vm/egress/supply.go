package egress

import (
	"context"
	"time"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// retryDelay follows a failure to reach the control plane or to start the process.
	retryDelay = 200 * time.Millisecond
	// renewalCheck is how often the certificate's age is looked at, when nothing else asks for the needs.
	renewalCheck = time.Minute
	// signGap spaces the requests for a certificate, so that one that keeps failing holds up no secret.
	signGap = 2 * time.Second
	// complaintGap spaces the log's lines about a failure that lasts.
	complaintGap = 30 * time.Second
)

// Run passes secrets and certificates from the control plane to the process, and starts that again if it dies. Call it once every VM
// is adopted. It returns when ctx ends.
func (c *Client) Run(ctx context.Context, nodes rpc.Client) {
	c.removeInherited()
	var signedAt, complainedAt time.Time
	for ctx.Err() == nil {
		started := c.started.Next()
		n, err := call(ctx, c, awaitNeeds, 0)
		if err == nil {
			err = c.supply(ctx, nodes, n, &signedAt)
		} else if ctx.Err() == nil {
			var wanted bool
			if wanted, err = c.revive(); !wanted {
				select {
				case <-started:
				case <-ctx.Done():
				}
			}
			signedAt = time.Time{}
		}
		if err != nil && ctx.Err() == nil {
			if time.Since(complainedAt) > complaintGap {
				c.cfg.Logger.Warn("cannot supply the egress proxy", "error", err)
				complainedAt = time.Now()
			}
			await.Sleep(ctx, retryDelay)
		}
	}
}

// revive starts the process again if any guest wants it.
func (c *Client) revive() (wanted bool, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.specs) == 0 {
		return false, nil
	}
	return true, c.restart()
}

// supply makes one call for the needs, or waits for others. It returns early when they change or the process dies.
func (c *Client) supply(ctx context.Context, nodes rpc.Client, n needs, signedAt *time.Time) error {
	if n.Key != nil && time.Since(*signedAt) >= signGap {
		*signedAt = time.Now()
		certificate, err := hostrpc.SignProxy.Call(ctx, nodes, *n.Key)
		if err == nil {
			_, err = call(ctx, c, giveCertificate, certificate)
		}
		return err
	}
	current, outdated := context.WithCancel(ctx)
	watched := make(chan struct{})
	defer func() { outdated(); <-watched }()
	go func() {
		defer close(watched)
		defer outdated()
		_, _ = awaitNeeds.Call(current, c.rpc, n.Version)
	}()
	if len(n.Secrets) == 0 {
		if n.Key != nil {
			await.Sleep(current, signGap)
		} else {
			await.Sleep(current, renewalCheck)
		}
		return nil
	}
	list, err := hostrpc.WatchSecrets.Call(current, nodes, hostrpc.WantedSecrets{Wanted: n.Secrets})
	if len(list.Secrets) > 0 {
		_, err = call(ctx, c, giveSecrets, list)
	} else if current.Err() != nil {
		return nil
	}
	return err
}
