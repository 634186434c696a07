package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestE2BsCLI(t *testing.T) {
	testsize.OnlyFull(t, "it starts Node.js many times")
	d := harness.Shared(t)
	node, program := filepath.Join(harness.Root(t), ".tools/bin/node"), filepath.Join(harness.Root(t), "node_modules/@e2b/cli/dist/index.js")
	if _, err := os.Stat(program); err != nil {
		t.Fatalf("%v: run `sudo make deps`", err)
	}
	e2b := func(input string, args ...string) string {
		t.Helper()
		cmd := d.Command(t, node, append([]string{program, "sandbox"}, args...)...)
		cmd.Env = append(cmd.Env, "HOME="+t.TempDir(), "NO_UPDATE_NOTIFIER=1", "NO_COLOR=1")
		cmd.Stdin = strings.NewReader(input)
		return harness.Exec(t, cmd).OK(t)
	}
	created := e2b("", "create", "--detach", "base")
	ids := listed(t, d)
	if len(ids) != 1 || !strings.Contains(created, ids[0]) {
		t.Fatalf("create said %q, and the sandboxes are %v", created, ids)
	}
	id := ids[0]
	t.Cleanup(func() { _ = d.Client.DeleteSandbox(harness.Context(t), id) })
	for _, step := range []struct{ input, command, want string }{
		{"piped", "exec " + id + " rev", "depip"},
		{"", "list", id},
		{"", "logs " + id, "Process started"},
		{"", "metrics " + id, "Memory"},
		{"", "pause " + id, id},
		{"", "resume " + id, id},
		{"", "kill " + id, id},
	} {
		if out := e2b(step.input, strings.Fields(step.command)...); !strings.Contains(out, step.want) {
			t.Errorf("%s printed %q, want %q in it", step.command, out, step.want)
		}
	}
	wantEqual(t, "the sandboxes left", len(listed(t, d)), 0)
}
