package agent_test

import (
	"testing"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/envd"
)

func TestATerminalHasAUTF8LocaleUnlessAnotherWasChosen(t *testing.T) {
	g := newGuest(t)
	cmd := sh(`printf %s "$LANG"`)
	equal(t, g.output(cmd), "")
	cmd.PTY = &envd.Size{Cols: 80, Rows: 24}
	equal(t, g.output(cmd), "C.UTF-8")
	g.setDefaults(agentapi.Defaults{User: "me", Env: map[string]string{"LANG": "POSIX"}})
	equal(t, g.output(cmd), "POSIX")
	cmd.Env = map[string]string{"LANG": "C"}
	equal(t, g.output(cmd), "C")
}
