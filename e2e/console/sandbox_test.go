package console

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
)

// reader is a page that tries to read the console's key, and says in its title what it got.
const reader = `<!doctype html><title>not run</title><script>
try { document.title = "read " + sessionStorage.getItem("warren.key") } catch (error) { document.title = error.name }
</script>`

// installVim copies this machine's vim with its libraries, because the guest's can be older.
func installVim(t *testing.T, sb *harness.Sandbox, vim string) {
	libraries := regexp.MustCompile(`/\S+`).FindAllString(string(ensure.Value(exec.CommandContext(t.Context(), "ldd", vim).Output())), -1)
	for _, path := range append(libraries, vim) {
		ensure.NoError(t, sb.Agent.WriteFile(harness.Context(t), "root", "/opt/vim/"+filepath.Base(path), bytes.NewReader(ensure.Value(os.ReadFile(path)))))
	}
	sb.Sudo(t, `echo 'exec /opt/vim/ld-* --library-path /opt/vim /opt/vim/vim.tiny "$@"' >/usr/local/bin/vim && chmod +x /usr/local/bin/vim /opt/vim/*`)
}

func TestPagesWithARealSandbox(t *testing.T) {
	requireBrowser(t)
	vim := tool(t, "vim.tiny")
	d := harness.Shared(t)
	ensure.Eventually(t, "warren dev prints the address", func() bool { return strings.Contains(d.Log(), "The console is at "+d.Endpoint+"/console") })
	ctx, sb := harness.Context(t), d.Create(t, client.CreateSandboxRequest{Metadata: map[string]string{"job": "eval-42", "note": markup}})
	ensure.NoError(t,
		sb.Agent.WriteFile(ctx, "", "/home/user/site/"+markup, strings.NewReader(markup)),
		sb.Agent.WriteFile(ctx, "", "/home/user/site/reader.html", strings.NewReader(reader)),
		sb.Agent.WriteFile(ctx, "", "/home/user/site/worker.js", strings.NewReader("")),
	)
	installVim(t, sb, vim)
	sb.Sh(t, "python3 -m http.server 8080 -d ~/site >/dev/null 2>&1 & until curl -fso /dev/null localhost:8080; do sleep 0.5; done")
	sb.Run(t, harness.Script("", "exit 3 # "+markup))
	if killed := sb.Run(t, harness.Script("", "exec tail /dev/zero")); killed.Code == 0 {
		t.Fatalf("a command that takes all memory gave %+v", killed)
	}
	drive(t, "origins.ts", d.Endpoint, d.APIKey, map[string]any{"sandbox": sb.ID, "token": sb.AccessToken})
	drive(t, "sandbox.ts", d.Endpoint, d.APIKey, map[string]any{"sandbox": sb.ID})
}
