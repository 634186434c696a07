package harnesses

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

// execAfterEntrypoint prints what a command meets in sandboxes whose IDs are their entrypoints' exit codes. It has no
// sandbox to run in, so one that gets past the check fails in Harbor's own code.
const execAfterEntrypoint = `
import asyncio
from warren_harbor import WarrenEnvironment

for code in ("0", "3", "143"):
    env = object.__new__(WarrenEnvironment)
    env._compose, env._with_entrypoint = None, {"id": code, "access_token": "token"}
    try:
        asyncio.run(env.exec("true"))
    except Exception as error:
        print(code, "ENTRYPOINT exited with code 3" in str(error))
`

func TestThePluginFailsATrialWhoseEntrypointHasFailed(t *testing.T) {
	testsize.OnlyFull(t, "it imports Harbor")
	gateway := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != envd.PathEntrypointStatus || r.Header.Get("X-Access-Token") != "token" {
			t.Errorf("the plug-in asked for %s with %v", r.URL, r.Header)
		}
		fmt.Fprintf(w, `{"ends": 1, "exit_code": %s}`, r.Header.Get("E2b-Sandbox-Id"))
	}))
	defer gateway.Close()
	cmd := exec.Command(filepath.Join(harness.PythonBin(t, "harbor"), "python"), "-B", "-c", execAfterEntrypoint)
	cmd.Env = append(append(os.Environ(), telemetryOff...), "E2B_SANDBOX_URL="+gateway.URL, "PYTHONPATH="+filepath.Join(harness.Root(t), "examples/harbor"))
	if got, want := harness.Exec(t, cmd).OK(t), "0 False\n3 True\n143 False"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
