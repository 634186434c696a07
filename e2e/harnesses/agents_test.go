package harnesses

import (
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
)

func TestOpenAIAgentsGuide(t *testing.T) {
	u := newUser(t, "openai-agents", client.Resources{})
	u.useRole(t, client.RoleUser)
	u.startOnce(t, "debian:12")
	u.write(t, "main.py", u.block(t, "SandboxAgent"))
	model := startModel(t, "exec_command", object{"cmd": "echo $(wc -l <words.txt) lines on $(hostname)", "yield_time_ms": 120_000})
	if out := u.run(t, u.block(t, "python main.py"), model...).OK(t); !strings.Contains(out, "3 lines on sandbox") {
		t.Errorf("the agent answered\n%s", out)
	}
}

func TestOpenAIAgentsSessions(t *testing.T) {
	u := newUser(t, "openai-agents", client.Resources{})
	u.useRole(t, client.RoleUser)
	u.runChecks(t, "agents_checks.py", 7, nil)
}
