package daemon

import (
	"context"
	"sync"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// relayLogins gives the storage server the logins that overlaybd images need, until ctx ends.
func (d *daemon) relayLogins(ctx context.Context) {
	var mirrors, allowed []string
	for _, m := range d.cfg.Images.Mirrors {
		mirrors = append(mirrors, m.For+"="+m.URL.String())
	}
	for _, a := range d.cfg.Images.Allowed {
		allowed = append(allowed, a.String())
	}
	var answers sync.WaitGroup
	defer answers.Wait()
	for {
		access := storageapi.RegistryAccess{Mirrors: mirrors, Allowed: allowed}
		if retry(ctx, d.cfg.Logger, "the storage server", func(error) bool { return false }, func() (err error) {
			access.LoginRef, err = storageapi.AwaitLoginWanted.Call(ctx, d.storage.client, rpc.Empty{})
			return err
		}) != nil {
			return
		}
		answers.Go(func() {
			stored, err := hostrpc.ReadLogin.Call(ctx, d.link.client, access.LoginRef)
			if err == nil {
				access.Login, err = d.images.LoginFor(ctx, access.LoginRef, stored)
			}
			if err == nil {
				_, err = storageapi.GiveLogin.Call(ctx, d.storage.client, access)
			}
			if err != nil && ctx.Err() == nil { // the storage server asks again
				d.cfg.Logger.Warn("cannot get a registry's login for the storage server", "registry", access.Registry, "error", err)
			}
		})
	}
}
