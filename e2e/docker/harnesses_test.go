package docker

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/imagetest"
)

// task is the name of the image that the first caller of taskImage made.
var task string

// taskImage is laid out as SWE-bench's are: /testbed is a repository with a bug, in which add subtracts.
func taskImage(t *testing.T) string {
	t.Helper()
	if task == "" {
		git := exec.Command("sh", "-euc", `printf 'def add(a, b):\n    return a - b\n' >calc.py
			git init -q; git add .; git -c user.name=test -c user.email=test@example.com commit -qm 'Add calc'`)
		git.Dir, git.Env = t.TempDir(), []string{"PATH=" + os.Getenv("PATH"), "GIT_CONFIG_NOSYSTEM=1"}
		harness.Exec(t, git).OK(t)
		task = publish("swebench/sweb.eval.x86_64.warren_1776_calc-1:latest", imagetest.Image{
			Layers: []imagetest.Layer{debianLayer(), layerOf(t, git.Dir, "testbed")}, Workdir: "/testbed",
		})
	}
	return task
}

func patchTo(expression string) string {
	return "diff --git a/calc.py b/calc.py\n--- a/calc.py\n+++ b/calc.py\n@@ -1,2 +1,2 @@\n def add(a, b):\n-    return a - b\n+    return " + expression + "\n"
}

// evalScript has its markers on standard error and its results on standard output, as SWE-bench's own
// have. A result that arrived after the second marker would count as a failure.
const evalScript = `#!/bin/bash
set -uxo pipefail
cd /testbed
cat >check.py <<'END'
from calc import add
results = {f"test_zero_{n}": add(n, 0) == n for n in range(500)} | {"test_sum": add(2, 3) == 5}
for name, passed in results.items():
    print("PASSED" if passed else "FAILED", name, flush=True)
raise SystemExit(not all(results.values()))
END
: '>>>>> Start Test Output'
python check.py
: '>>>>> End Test Output'
`

func TestSWEBenchGradesAGoldPatchAndAWrongOne(t *testing.T) {
	const id = "warren__calc-1"
	r := newReader(t, "swebench")
	var passing []string
	for n := range 500 {
		passing = append(passing, fmt.Sprint("test_zero_", n))
	}
	r.write(t, "tasks.jsonl", string(ensure.Value(json.Marshal(map[string]any{
		"instance_id": id, "image": taskImage(t), "repo": "warren/calc", "version": "1", "patch": patchTo("a + b"),
		"FAIL_TO_PASS": []string{"test_sum"}, "PASS_TO_PASS": passing,
		"eval_script": evalScript, "log_parser": "parse_log_pytest", "eval_type": "pass_and_fail",
	}))))
	r.write(t, "predictions.jsonl", string(ensure.Value(json.Marshal(map[string]any{
		"instance_id": id, "model_name_or_path": "wrong", "model_patch": patchTo("a + 2 * b"),
	}))))
	output := r.run(t, "sh", "-euc", codeIn(t, guide, "swebench eval", "verified", "tasks.jsonl"))

	for _, run := range []struct{ name, model, want string }{
		{"gold", "gold", "resolved [" + id + "], unresolved [], failed [] []"},
		{"mine", "wrong", "resolved [], unresolved [" + id + "], failed [test_sum] []"},
	} {
		var summary struct {
			Resolved   []string `json:"resolved_ids"`
			Unresolved []string `json:"unresolved_ids"`
			Unstopped  []string `json:"unstopped_containers"`
		}
		var report map[string]struct {
			Tests map[string]struct{ Failure []string } `json:"tests_status"`
		}
		logs := filepath.Join("logs/run_evaluation", run.name, run.model, id)
		log := r.run(t, "cat", filepath.Join(logs, "run_instance.log"))
		t.Cleanup(func() {
			if t.Failed() {
				t.Logf("%s\n%s", output, log)
			}
		})
		must(t, json.Unmarshal([]byte(r.run(t, "cat", run.model+"."+run.name+".json")), &summary))
		must(t, json.Unmarshal([]byte(r.run(t, "cat", filepath.Join(logs, "report.json"))), &report))
		tests := report[id].Tests
		wantEqual(t, run.model, fmt.Sprintf("resolved %v, unresolved %v, failed %v %v",
			summary.Resolved, summary.Unresolved, tests["FAIL_TO_PASS"].Failure, tests["PASS_TO_PASS"].Failure), run.want)
		// The harness only logs a clean-up that fails.
		if len(summary.Unstopped) > 0 || strings.Contains(log, "ERROR") {
			t.Errorf("the run %s left %v, or logged an error", run.name, summary.Unstopped)
		}
	}
	r.wantNoneLeft(t)
}

// miniSWEAgentChecks goes on from the guide's program. A timeout kills the CLI, and not the container.
const miniSWEAgentChecks = `
from minisweagent.exceptions import Submitted
env.config.env["A"] = "b c"
result = env.execute({"command": "echo $A; echo no >&2; exit 7"})
assert (result["output"], result["returncode"]) == ("b c\nno\n", 7), result
assert env.execute({"command": "sleep 600"}, timeout=1)["returncode"] == -1
try:
    env.execute({"command": "sed -i 's/a - b/a + b/' calc.py; echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; git diff -U0 | tail -1"})
except Submitted as end:
    print(end.messages[0]["content"])
`

func TestMiniSWEAgentsEnvironment(t *testing.T) {
	r := newReader(t, "mini-swe-agent")
	program := codeIn(t, guide, "DockerEnvironment(", "registry.example/task:1", taskImage(t), "env.cleanup()", miniSWEAgentChecks+"env.cleanup()")
	if got := r.run(t, "python", "-c", program); !strings.HasSuffix(got, "\nAdd calc\n\n+    return a + b") {
		t.Errorf("it prints %q", got)
	}
	r.wantNoneLeft(t)
}

func TestSWEReXsDeployment(t *testing.T) {
	r := newReader(t, "swe-rex")
	server := imagetest.Tar(imagetest.File("usr/local/bin/swerex-remote", 0o755, "#!/bin/sh\nPYTHONPATH=/opt/rex exec python3 -m swerex \"$@\"\n"))
	image := publish("swe-rex:1", imagetest.Image{Layers: []imagetest.Layer{
		debianLayer(), layerOf(t, filepath.Join(harness.PythonBin(t, "swe-rex"), "../guest"), "opt/rex"), imagetest.Plain(server),
	}})
	if got := r.run(t, "python", "-c", codeIn(t, guide, "DockerDeployment(", "registry.example/task:1", image)); !strings.Contains(got, "the session is in /usr") {
		t.Errorf("it prints %q", got)
	}
	r.wantNoneLeft(t)
}
