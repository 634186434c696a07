package e2e

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
)

const (
	releaseVersion = "1.2.3"
	releaseName    = "warren_" + releaseVersion + "_linux_" + runtime.GOARCH
	releaseArchive = releaseName + ".tar.gz"
	releaseSums    = "warren_" + releaseVersion + "_SHA256SUMS"
	providerZip    = "terraform-provider-" + releaseName + ".zip"
)

// smallRelease has a release's names and checksums, and a few bytes for each program.
func smallRelease(t *testing.T) fstest.MapFS {
	t.Helper()
	entries := []it.Entry{it.File(releaseName+"/warren", 0o755, "new")}
	units, err := filepath.Glob(filepath.Join(harness.Root(t), "examples", "systemd", "*"))
	must(t, err)
	for _, path := range units {
		entries = append(entries, it.File(releaseName+"/systemd/"+filepath.Base(path), 0o644, textOf(t, path)))
	}
	archive, zip := it.Gzip(it.Tar(entries...)).Blob, []byte("the provider")
	return fstest.MapFS{
		releaseArchive:                      {Data: archive},
		providerZip:                         {Data: zip},
		releaseSums:                         {Data: fmt.Appendf(nil, "%x  %s\n", sha256.Sum256(archive), releaseArchive)},
		"terraform-provider-" + releaseSums: {Data: fmt.Appendf(nil, "%x  %s\r\n", sha256.Sum256(zip), providerZip)},
	}
}

func textOf(t *testing.T, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return string(data)
}

func TestInstallScriptInstallsOnlyWhatMatchesItsChecksum(t *testing.T) {
	needPrograms(t, "curl")
	for name, c := range map[string]struct {
		damage  func(fstest.MapFS)
		wantErr string
	}{
		"whole":            {func(fstest.MapFS) {}, ""},
		"changed archive":  {func(r fstest.MapFS) { r[releaseArchive].Data[20]++ }, releaseArchive + " does not have the checksum"},
		"changed provider": {func(r fstest.MapFS) { r[providerZip].Data = nil }, providerZip + " does not have the checksum"},
		"unlisted archive": {func(r fstest.MapFS) { r[releaseSums].Data = nil }, "has no checksum for " + releaseArchive},
		"no checksums":     {func(r fstest.MapFS) { delete(r, releaseSums) }, "cannot get " + releaseSums},
	} {
		t.Run(name, func(t *testing.T) {
			release := smallRelease(t)
			c.damage(release)
			server := httptest.NewServer(http.FileServerFS(release))
			defer server.Close()
			prefix := filepath.Join(t.TempDir(), "a & b")
			must(t, os.MkdirAll(filepath.Join(prefix, "bin"), 0o755))
			must(t, os.WriteFile(filepath.Join(prefix, "bin", "warren"), []byte("old"), 0o755))

			got := harness.Exec(t, exec.Command(filepath.Join(harness.Root(t), "scripts", "install.sh"), "v"+releaseVersion, server.URL+"/", prefix))
			if c.wantErr != "" {
				if got.Code != 1 || !strings.Contains(got.Stderr, c.wantErr) {
					t.Errorf("got %+v, want an error with %q", got, c.wantErr)
				}
				wantEqual(t, "the installed program", textOf(t, prefix, "bin/warren"), "old")
				return
			}
			got.OK(t)
			wantEqual(t, "the installed program", textOf(t, prefix, "bin/warren"), "new")
			wantEqual(t, "the mirror", textOf(t, prefix, "share/terraform/plugins/registry.terraform.io/warren-vm/warren", providerZip), "the provider")
			if unit := textOf(t, prefix, "lib/systemd/system/warren-server.service"); !strings.Contains(unit, "\nExecStart=\""+prefix+"/bin/warren\" server\n") {
				t.Errorf("the unit does not start the installed program:\n%s", unit)
			}
			if unit := textOf(t, prefix, "lib/systemd/system/warren-volumes.service"); !strings.Contains(unit, "\nExecStop=\""+prefix+"/bin/warren-hostd\" pause\n") {
				t.Errorf("the unit does not stop with the installed program:\n%s", unit)
			}
		})
	}
}

func TestInstallScriptKeepsNeedrestartFromTheVolumeServer(t *testing.T) {
	needPrograms(t, "perl")
	source := t.TempDir()
	must(t, os.CopyFS(source, smallRelease(t)))
	overlay(t, "/etc")
	overlay(t, "/usr/local")
	must(t, os.MkdirAll("/etc/needrestart", 0o755))
	harness.Exec(t, exec.Command(filepath.Join(harness.Root(t), "scripts", "install.sh"), releaseVersion, source)).OK(t)

	// needrestart evaluates the file as Perl, and skips a service whose pattern in override_rc maps to 0.
	const skipped = `use strict; my %nrconf = (override_rc => {qr(^dbus) => 0}); eval do { local $/; <STDIN> }; die $@ if $@;
		my $rules = $nrconf{override_rc};
		print join " ", grep { my $unit = $_; grep { $unit =~ /$_/ && !$rules->{$_} } keys %$rules } @ARGV`
	perl := exec.Command("perl", "-e", skipped, "dbus.service", "warren-hostd.service", "warren-server.service", "warren-volumes.service")
	perl.Stdin = strings.NewReader(textOf(t, "/etc/needrestart/conf.d/warren.conf"))
	wantEqual(t, "the services that are not restarted", harness.Exec(t, perl).OK(t), "dbus.service warren-volumes.service")
}
