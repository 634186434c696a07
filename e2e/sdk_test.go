package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

// The programs use the published SDKs, and know of Warren only what `warren env` prints.
func TestPublishedSDKs(t *testing.T) {
	for name, run := range map[string]struct{ interpreter, program string }{
		"Python":         {".tools/venv/bin/python", "e2e/sdk/tour.py"},
		"JavaScript":     {".tools/bin/node", "e2e/sdk/tour.ts"},
		"PythonAsync":    {".tools/venv/bin/python", "e2e/sdk/tour_async.py"},
		"JavaScript2.45": {".tools/bin/node", "e2e/sdk/oldest.ts"},
	} {
		t.Run(name, func(t *testing.T) {
			d := harness.Shared(t)
			interpreter := filepath.Join(harness.Root(t), run.interpreter)
			if _, err := os.Stat(interpreter); err != nil && harness.Lab() {
				t.Skipf("the lab has no %s", run.interpreter)
			} else if err != nil {
				t.Fatalf("%v: run `sudo make deps`", err)
			}
			t.Cleanup(func() {
				for _, id := range listed(t, d) {
					t.Errorf("sandbox %s is left", id)
					must(t, d.Client.DeleteSandbox(harness.Context(t), id))
				}
			})
			out := harness.Exec(t, d.Command(t, interpreter, filepath.Join(harness.Root(t), run.program))).OK(t)
			if !strings.HasSuffix(out, "done") {
				t.Errorf("the program stopped early:\n%s", out)
			}
			t.Log(out)
		})
	}
}

func TestAStreamNamesWhatStoppedItsSandbox(t *testing.T) {
	testsize.OnlyFull(t, "it stops eight sandboxes")
	d := harness.Shared(t)
	for _, program := range []string{"stopped.py", "stopped.ts"} {
		t.Log(runSDKProgram(t, d, "", "e2e/sdk/"+program, servedTemplate(t, d).Spec.Name).OK(t))
	}
	sb := createServed(t, d)
	got := d.Warren(t, "exec", "--user", "root", sb.ID, "sh", "-c", "cat; echo c > /proc/sysrq-trigger")
	if want := "ended before the stream completed: it has ended (workload): "; got.Code != 125 || !strings.Contains(got.Stderr, want) {
		t.Errorf("warren exec gave %+v, want %q", got, want)
	}
}
