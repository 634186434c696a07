package e2e

import (
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestCLICopiesTreesBothWays(t *testing.T) {
	testsize.OnlyFull(t, "it runs tar in a guest many times")
	d := harness.Shared(t)
	sb, dir := d.Create(t, client.CreateSandboxRequest{}), t.TempDir()
	local := func(script string) string {
		t.Helper()
		return harness.Exec(t, exec.Command("sh", "-ec", "cd "+dir+"; "+script)).OK(t)
	}
	cp := func(args ...string) harness.Result {
		t.Helper()
		cmd := d.Command(t, harness.Bin(t, "warren"), append([]string{"cp"}, args...)...)
		cmd.Dir = dir
		return harness.Exec(t, cmd)
	}
	refused := func(cause string, args ...string) {
		t.Helper()
		if r := cp(args...); r.Code != 1 || !strings.Contains(r.Stderr, cause) {
			t.Errorf("cp %v: got %+v, want %q", args, r, cause)
		}
	}
	local(`mkdir -p src/empty src/deep/er; cd src; echo 'echo ran' > run; chmod 755 run; : > '-odd name'; chmod 600 ./-odd*
		echo x > "$(printf 'caf\351')"; echo y > deep/er/$(printf '%0200d' 0); ln -s ../run deep/link; ln -s /etc away`)
	large := make([]byte, 600_000)
	_, _ = rand.Read(large)
	must(t, os.WriteFile(filepath.Join(dir, "src", "large"), large, 0o600))
	const describe = `{ find . -mindepth 1 -printf '%y %m %p %l\n'; find . -type f -exec cksum {} +; } | LC_ALL=C sort | cat -v`
	want := local("cd src; " + describe)

	cp("src", sb.ID+":").OK(t)
	wantEqual(t, "the tree in the sandbox", sb.Sh(t, "cd ~/src; find . ! -user $(id -un); "+describe), want)
	cp(sb.ID+":src", "back").OK(t)
	wantEqual(t, "the tree that came back", local("cd back; "+describe), want)
	cp(sb.ID+":src/.", "back").OK(t)
	wantEqual(t, "the tree after a second copy", local("cd back; "+describe), want)

	cp("src/run", sb.ID+":/tmp/new/").OK(t)
	wantEqual(t, "a script in the sandbox", sb.Sh(t, "/tmp/new/run"), "ran")
	cp(sb.ID+":/tmp/new/run", ".").OK(t)
	wantEqual(t, "the script that came back", local("./run"), "ran")

	local("mkdir elsewhere; ln -s ../elsewhere back/new")
	refused("is a link", sb.ID+":/tmp/new", "back")
	refused("--max-size", "--max-size", "100KiB", sb.ID+":src", "small")
	refused("does not exist", sb.ID+":nothing", ".")
	refused("--user root", "src/.", sb.ID+":/usr")

	if log := d.Warren(t, "logs", sb.ID).OK(t); !strings.Contains(log, "Sandbox created") || !strings.Contains(log, "tar -cf") {
		t.Errorf("logs printed\n%s", log)
	}
}
