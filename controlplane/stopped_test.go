package controlplane_test

import (
	"errors"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/testsize"
)

// startCommand returns a function that waits for the end of a command's stream, and checks its reason.
// No reason stands for a connection that is reset.
func (c *cluster) startCommand(sb client.Sandbox) (wantEnd func(reason string)) {
	_, header := c.Gateway(sb, client.AgentPort)
	stream := must(envd.Client{HTTP: c.http, Base: c.endpoint, Header: header}.Start(c.ctx, envd.Shell("sleep")))
	return func(reason string) {
		c.t.Helper()
		_, err := stream.Wait(nil, nil)
		named := errors.As(err, new(*envd.Error))
		want := "the connection to sandbox " + sb.ID + " ended before the stream completed: " + reason
		if !errors.Is(err, envd.Unavailable) || named != (reason != "") || named && !strings.HasPrefix(err.Error(), want) ||
			!named && !errors.Is(err, syscall.ECONNRESET) {
			c.t.Errorf("the stream ended with %v, want the reason %q", err, reason)
		}
	}
}

func TestAStreamSaysWhyItsSandboxStopped(t *testing.T) {
	n := startNodes(t, 3)
	for _, node := range []*member{n.leader(), n.followers()[0]} {
		c := n.via(node)
		for reason, stop := range map[string]func(id string){
			"it has ended (deleted): its owner deleted it": func(id string) { check(t, c.DeleteSandbox(n.ctx, id)) },
			"it has ended (timeout): it reached its deadline": func(id string) {
				c.send("POST", "/sandboxes/"+id+"/timeout", `{"timeout":0}`)
			},
			"it has ended (workload): kernel panic": func(id string) { n.host.End(id, hostrpc.WorkloadFault, "kernel panic") },
			"it was paused":                         func(id string) { c.pause(id) },
			"it was rolled back to snapshot": func(id string) {
				must(c.Rollback(n.ctx, id, client.RollbackRequest{Snapshot: c.snapshot(id, "").ID}))
			},
			// The command lives on, and a client may connect to it again.
			"": func(id string) { n.host.Evict(id, hostrpc.EvictBusy) },
		} {
			sb := c.create("base")
			wantEnd := c.startCommand(sb)
			stop(sb.ID)
			wantEnd(reason)
		}
	}
	wantEnd := n.startCommand(n.create("base"))
	n.host.Down()
	check(t, n.host.Up())
	wantEnd("")
}

func TestAStreamSaysThatItsHostWasLost(t *testing.T) {
	testsize.OnlyFull(t, "it waits for a lease and for the loss of two hosts")
	c := startLeased(t, "restore", 3*testLease)
	leased, plain := c.saved("web"), c.create("base")
	other := c.takeOver(leased)
	// This host keeps its connections open.
	wantRestored, wantLost := c.startCommand(leased), c.startCommand(plain)
	c.host.Mute(true)
	wantRestored("it was set back to an earlier state: its host " + c.host.ID() + " was lost")
	wantLost("it has ended (platform): its host " + c.host.ID() + " was lost")

	sb := must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{TimeoutSeconds: int(time.Hour.Seconds())}))
	wantEnd := c.startCommand(sb)
	other.Down()
	wantEnd("it ") // it cannot be reached, or has ended by the time that the leader gives up
	c.wantEnded(sb, "was lost")
}
