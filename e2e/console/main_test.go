// Package console tests the web console in Chromium. Each Go test sets a cluster up, and runs the TypeScript files that drive the browser.
package console

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testnet"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestMain(m *testing.M) { os.Exit(harness.Main(m)) }

// markup would run a script if a page took it for HTML. It has no slash, so that it can also be a file's name.
const markup = `<img src=x class=injected onerror="alert(1)"><b class=injected>'&amp;`

// tool returns the path of a program that scripts/deps.sh installs.
func tool(t *testing.T, name string) string {
	t.Helper()
	path, err := exec.LookPath(filepath.Join(harness.Root(t), ".tools", "bin", name))
	if err != nil {
		if path, err = exec.LookPath(name); err != nil {
			t.Skipf("%s is not installed: run `sudo scripts/deps.sh browser`", name)
		}
	}
	return path
}

// requireBrowser skips the test unless a browser can run in the tests' closed network.
func requireBrowser(t *testing.T) {
	t.Helper()
	testsize.OnlyFull(t, "it starts a browser")
	testnet.Require(t)
	tool(t, "node")
	tool(t, "chromium")
}

// runNode runs a file of Node's tests, which browser.ts gives the facts to.
func runNode(t *testing.T, file string, facts map[string]any) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), tool(t, "node"), "--test-reporter=spec", file)
	cmd.Env = append(os.Environ(), "HOME="+t.TempDir(), "WARREN_TEST_FACTS="+string(ensure.Value(json.Marshal(facts))))
	cmd.Stdout, cmd.Stderr = t.Output(), t.Output()
	if err := cmd.Run(); err != nil {
		t.Errorf("%s: %v", file, err)
	}
}

func drive(t *testing.T, file, endpoint, key string, facts map[string]any) {
	t.Helper()
	facts["endpoint"], facts["key"], facts["markup"], facts["chromium"] = endpoint, key, markup, tool(t, "chromium")
	runNode(t, file, facts)
}

func TestTheTerminalEmulatorAndTheSearchSyntax(t *testing.T) { runNode(t, "modules.ts", nil) }
