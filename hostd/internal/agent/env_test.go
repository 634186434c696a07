package agent_test

import (
	"net"
	"os"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/agent"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestEnvSocketGivesThePresentVariables(t *testing.T) {
	dir, err := os.MkdirTemp("", "env") // a socket's path must be short
	ensure.NoError(t, err)
	t.Cleanup(func() { ensure.NoError(t, os.RemoveAll(dir)) })
	g := newGuest(t, func(c *agent.Config) { c.EnvSocket = dir + "/env" })
	ask := func() string {
		conn, err := net.Dial("unix", dir+"/env")
		ensure.NoError(t, err)
		defer conn.Close()
		return text(t, conn)
	}
	equal(t, ask(), "{}\n")
	g.setIdentity("child")
	equal(t, ask(), `{"E2B_SANDBOX_ID":"child"}`+"\n")
	g.setDefaults(agentapi.Defaults{User: "me", Env: map[string]string{"A": `"é" $(true)`}})
	equal(t, ask(), `{"A":"\"é\" $(true)"}`+"\n")
}
