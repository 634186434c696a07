package controlplane_test

import (
	"errors"
	"sync"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
)

func TestOnlyOneLiveSandboxGetsUniqueMetadata(t *testing.T) {
	c := startCluster(t)
	req := client.CreateSandboxRequest{Metadata: map[string]string{"name": "db"}, UniqueMetadata: "name"}
	refused := func(err error) bool {
		e, ok := errors.AsType[*client.Error](err)
		return ok && errors.Is(err, client.ErrConflict) && e.ErrorCode == client.CodeNotUnique
	}
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			if _, err := c.CreateSandbox(c.ctx, req); err != nil && !refused(err) {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	all := c.list()
	if len(all) != 1 {
		t.Fatalf("there are %d sandboxes", len(all))
	}
	must(c.Pause(c.ctx, all[0].ID, client.PauseRequest{}))
	if _, err := c.CreateSandbox(c.ctx, req); !refused(err) {
		t.Errorf("beside a paused sandbox: %v", err)
	}
	must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Metadata: map[string]string{"name": "web"}, UniqueMetadata: "name"}))
	check(t, c.DeleteSandbox(c.ctx, all[0].ID))
	must(c.CreateSandbox(c.ctx, req))

	// A sandbox counts even if its own create did not ask for uniqueness, and so do a warm one and a fork.
	c.pool(client.PoolSpec{Warm: 1})
	for _, template := range []string{"base", "web"} {
		req.Metadata = map[string]string{"name": "from " + template}
		sb := must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: template, Metadata: req.Metadata}))
		if _, err := c.CreateSandbox(c.ctx, req); !refused(err) {
			t.Errorf("beside a sandbox of %s: %v", template, err)
		}
		must(c.Fork(c.ctx, sb.ID, client.ForkRequest{}))
		check(t, c.DeleteSandbox(c.ctx, sb.ID))
		if _, err := c.CreateSandbox(c.ctx, req); !refused(err) {
			t.Errorf("beside a fork: %v", err)
		}
	}
	if _, err := c.CreateSandbox(c.ctx, client.CreateSandboxRequest{UniqueMetadata: "name"}); !errors.Is(err, client.ErrInvalid) {
		t.Errorf("without the key: %v", err)
	}
}
