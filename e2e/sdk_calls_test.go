package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
)

// manualPrefixes holds what the manual writes before the calls of a class, where that is not the class's name.
var manualPrefixes = map[string]string{
	"Sandbox": "", "SandboxApi": "", "SandboxBase": "", "Filesystem": "files",
	"TemplateBase": "Template", "TemplateBuilder": "Template", "SecretBase": "Secret",
}

// helperClass matches the classes that only configure a client or hand over the result of another call.
var helperClass = regexp.MustCompile(`Paginator$|ConnectionConfig$|^(FileStreamReader|ReadyCmd|LogEntry|DefaultBuildLogger|DockerfileParserInterface)$`)

// callKey is the same for a call's names in Python and in JavaScript.
func callKey(prefix, method string) string {
	return strings.ToLower(prefix + "." + strings.ReplaceAll(method, "_", ""))
}

// callsInManual reads the first column of the tables of calls. A name without a prefix has that of the
// name before it in the cell. In the section on templates, the first name needs none.
func callsInManual(page string) map[string]bool {
	calls, inTable, quoted := map[string]bool{}, false, regexp.MustCompile("`([^`]+)`")
	var sectionPrefix string
	for line := range strings.Lines(page) {
		if strings.HasPrefix(line, "## ") {
			sectionPrefix = map[string]string{"## Templates\n": "Template"}[line]
		}
		if inTable = strings.HasPrefix(line, "| Call |") || inTable && strings.HasPrefix(line, "|"); !inTable {
			continue
		}
		prefix := sectionPrefix
		for _, match := range quoted.FindAllStringSubmatch(strings.Split(line, "|")[1], -1) {
			method := match[1]
			if before, after, ok := strings.Cut(method, "."); ok {
				prefix, method = before, after
			}
			calls[callKey(prefix, method)] = true
		}
	}
	return calls
}

func TestTheManualListsEveryCallOfTheSDKs(t *testing.T) {
	if harness.Lab() {
		t.Skip("the lab has no SDKs")
	}
	listed := callsInManual(string(ensure.Value(os.ReadFile(filepath.Join(harness.Root(t), "docs/using/e2b.md")))))
	for _, program := range []string{"calls.py", "calls.ts"} {
		cmd := exec.CommandContext(t.Context(), sdkInterpreter(t, program), filepath.Join(harness.Root(t), "e2e/sdk", program))
		calls := harness.Exec(t, cmd).OK(t)
		if !strings.Contains(calls, "\nCommands.run\n") {
			t.Errorf("%s does not find the SDK's calls:\n%s", program, calls)
		}
		for call := range strings.FieldsSeq(calls) {
			class, method, _ := strings.Cut(strings.TrimPrefix(call, "Async"), ".")
			prefix, renamed := manualPrefixes[class]
			if !renamed {
				prefix = class
			}
			if !helperClass.MatchString(class) && !listed[callKey(prefix, method)] && !listed[callKey(prefix, "*")] {
				t.Errorf("%s finds %s, which docs/using/e2b.md does not list", program, call)
			}
		}
	}
}
