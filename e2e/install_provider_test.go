package e2e

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestInitFindsTheProviderThatTheInstallScriptMirrors(t *testing.T) {
	// init unpacks the provider and does not run it, so an empty program will do.
	var provider bytes.Buffer
	archive := zip.NewWriter(&provider)
	_, err := archive.Create("terraform-provider-warren_v" + releaseVersion)
	must(t, err)
	must(t, archive.Close())
	release, source := smallRelease(t), t.TempDir()
	release[providerZip].Data = provider.Bytes()
	release["terraform-provider-"+releaseSums].Data = fmt.Appendf(nil, "%x  %s\n", sha256.Sum256(provider.Bytes()), providerZip)
	must(t, os.CopyFS(source, release))
	overlay(t, "/etc")
	overlay(t, "/usr/local")
	must(t, os.RemoveAll("/usr/local/share/terraform"))
	harness.Exec(t, exec.Command(filepath.Join(harness.Root(t), "scripts", "install.sh"), releaseVersion, source)).OK(t)

	// A CLI that misses the mirror asks this empty registry in place of its own.
	empty := httptest.NewServer(http.NotFoundHandler())
	defer empty.Close()
	for cli, registry := range map[string]string{"terraform": "registry.terraform.io", "tofu": "registry.opentofu.org"} {
		t.Run(cli, func(t *testing.T) {
			if cli == "tofu" {
				testsize.OnlyFull(t, "only `make test-full` installs OpenTofu")
			}
			needPrograms(t, cli)
			dir := t.TempDir()
			settings := filepath.Join(dir, "settings.tfrc")
			must(t, os.WriteFile(settings, fmt.Appendf(nil, `host %q { services = { "providers.v1" = "%s/" } }`, registry, empty.URL), 0o644))
			must(t, os.WriteFile(filepath.Join(dir, "main.tf"), []byte(textOf(t, harness.Root(t), "examples/provider/provider.tf")), 0o644))
			cmd := exec.Command(cli, "-chdir="+dir, "init", "-no-color")
			cmd.Env = []string{"HOME=" + dir, "TF_CLI_CONFIG_FILE=" + settings, "CHECKPOINT_DISABLE=1"}
			if out := harness.Exec(t, cmd).OK(t); !strings.Contains(out, "Installed warren-vm/warren v"+releaseVersion) {
				t.Errorf("the release's provider was not installed:\n%s", out)
			}
		})
	}
}
