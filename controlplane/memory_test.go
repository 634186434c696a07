package controlplane_test

import (
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func TestSandboxesThatAHostEvictsComeBack(t *testing.T) {
	c := startCluster(t)
	idle, busy := c.create("base"), c.create("base")
	c.write(idle, "idle")
	c.write(busy, "busy")
	c.host.SetMemoryShort(true)
	c.host.Evict(idle.ID, hostrpc.EvictIdle)
	c.host.Evict(busy.ID, hostrpc.EvictBusy)

	c.awaitState(idle.ID, client.SandboxPaused)
	if !c.get(idle.ID).Dozing {
		t.Error("the idle sandbox is not marked as dozing")
	}
	eventually(t, "only the busy sandbox runs again, without a request", func() bool {
		guests := c.host.Guests()
		return len(guests) == 1 && guests[0].Sandbox == busy.ID && guests[0].Epoch > busy.Epoch
	})
	c.restart()
	c.host.SetMemoryShort(false)
	c.awaitState(idle.ID, client.SandboxRunning)
	c.wantGuest(busy, "busy", "busy")
	c.wantGuest(idle, "idle", "idle")
	if got := c.get(idle.ID); !got.Deadline.Equal(idle.Deadline) {
		t.Errorf("the deadline moved from %v to %v", idle.Deadline, got.Deadline)
	}
}
