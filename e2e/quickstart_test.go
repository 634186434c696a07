//go:build linux

package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testnet"
	"github.com/warren-vm/warren/testkit/testsize"
)

// overlay sends what is written below a directory elsewhere, until the test ends. Only the tests'
// own mount namespace sees it.
func overlay(t *testing.T, dir string) {
	t.Helper()
	testnet.Require(t)
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", dir, t.TempDir(), t.TempDir())
	if err := syscall.Mount("overlay", dir, "overlay", 0, options); err != nil {
		t.Skipf("cannot put an overlay on %s, which the page's commands would change: %v", dir, err)
	}
	t.Cleanup(func() { must(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
}

// quickstartScripts returns the page's commands: those that install, the one that is left running,
// and those of the second shell. A comment "# prints: TEXT" becomes a check.
func quickstartScripts(t *testing.T) (install, dev, use string) {
	t.Helper()
	var script string
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(textOf(t, harness.Root(t), "docs/using/quickstart.md"), -1) {
		script += block[1]
	}
	for _, edit := range [][2]string{
		// These two need the internet, and `make test-full` has installed the same.
		{`sudo apt-get install .*`, ""},
		{`python3 -m venv .* pip install e2b`, `. "$$VENV/bin/activate"`},
		{`(.*\S) +# prints: (.*)`, `printed=$$($1); [ "$$printed" = '$2' ]`},
	} {
		line := regexp.MustCompile("(?m)^" + edit[0] + "$")
		if !line.MatchString(script) {
			t.Fatalf("the page has no line like %s", edit[0])
		}
		script = line.ReplaceAllString(script, edit[1])
	}
	parts := regexp.MustCompile(`(?s)^(.*)\nsudo ([^\n]*?) +# leave it running\n(.*)$`).FindStringSubmatch(script)
	if parts == nil {
		t.Fatal("the page has no command that is left running")
	}
	return parts[1], parts[2], parts[3]
}

// It builds a release, installs it in /usr/local, and from then on uses no program of the checkout.
// Terraform finds the provider in the mirror that install.sh made.
func TestQuickstartPageWorksOnAnInstalledRelease(t *testing.T) {
	testsize.OnlyFull(t, "it builds a release, and boots two templates")
	needPrograms(t, "make", "goreleaser", "terraform")
	install, dev, use := quickstartScripts(t)
	root := harness.Root(t)
	for _, dir := range []string{root, "/usr/local", "/var/lib"} {
		overlay(t, dir)
	}
	for _, earlier := range []string{"/var/lib/warren-dev", "/usr/local/share/terraform", filepath.Join(root, "dist")} {
		must(t, os.RemoveAll(earlier))
	}
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Minute)
	t.Cleanup(cancel)
	shell := func(dir, script string, env ...string) *exec.Cmd {
		// The tests are root, and sudo would drop the variables that keep them apart from the machine.
		cmd := exec.CommandContext(ctx, "bash", "-euxo", "pipefail", "-c", `sudo() { "$@"; }`+"\n"+script)
		cmd.Dir, cmd.WaitDelay = dir, time.Second
		cmd.Env = append(os.Environ(), "PATH=/usr/local/bin:"+os.Getenv("PATH"), "MAKEFLAGS=", "WARREN_VMM="+harness.VMM(),
			"WARREN_CGROUP_PARENT="+testnet.CgroupParent()+"/quickstart")
		cmd.Env = append(cmd.Env, env...)
		return cmd
	}

	harness.Exec(t, shell(root, install)).OK(t)
	wantEqual(t, "the program", harness.Exec(t, shell("/", "command -v warren")).OK(t), "/usr/local/bin/warren")

	running := shell("/", "exec "+dev)
	stop := startInBackground(t, running, syscall.SIGINT)
	harness.Eventually(t, func() error { return exec.Command("curl", "--fail", "--silent", "http://127.0.0.1:8000/health").Run() })

	const nothingIsLeft = `left=$(warren ls --quiet; warren pool list --output json); [ "$left" = '[]' ]`
	out := harness.Exec(t, shell(t.TempDir(), use+nothingIsLeft,
		"HOME="+t.TempDir(), "TF_CLI_CONFIG_FILE=", "TF_CLI_ARGS=-no-color", "VENV="+filepath.Join(root, ".tools", "venv"))).OK(t)
	if !strings.Contains(out, "Installed warren-vm/warren v0.1.0") {
		t.Errorf("Terraform did not install the release's provider:\n%s", out)
	}
	stop(syscall.SIGINT)
	wantEqual(t, "the exit code of warren dev", running.ProcessState.ExitCode(), 0)
}
