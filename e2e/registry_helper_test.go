package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
)

// The image is in overlaybd format, so the storage server needs the helper's login too.
func TestAGrantedTeamPullsWithTheHostsHelperAndDownloadsAManifestOnce(t *testing.T) {
	testsize.OnlyFull(t, "it starts an instance of its own")
	registry, helper := startDockerRegistry(t, true), filepath.Join(t.TempDir(), "helper")
	script := fmt.Appendf(nil, "#!/bin/sh\necho '{\"Username\":%q,\"Secret\":%q}'\n", registryAccount.Username, registryAccount.Password)
	must(t, os.WriteFile(helper, script, 0o700))
	d := harness.Start(t, harness.Options{Args: []string{"--registry-helper", "default@" + registry.host + "=" + helper}, Env: []string{"WARREN_TRUST_TAGS=1ns"}})
	manifest, ref := overlaybdImage(t, 1<<10).Manifest(), registry.host+"/blocks:latest"
	must(t, imagetest.Push(registry.base, "blocks:latest", imagetest.Index(manifest)))
	for range 2 {
		sb := createAtOnce(t, d, []string{ref}, nil)[0]
		wantEqual(t, "the image's file", sb.Run(t, envd.Shell("cat /greeting")).OK(t), "hello")
	}
	registry.mu.Lock()
	gets := registry.downloads["latest"] + registry.downloads[manifest.Digest()]
	registry.mu.Unlock()
	wantEqual(t, "GETs of the index and the manifest", gets, 2)

	_, err := d.Client.CreateTeam(harness.Context(t), client.TeamSpec{Name: "other"})
	must(t, err)
	key := d.Warren(t, "key", "create", "--team", "other", "--role", "user").OK(t)
	other, err := client.New(client.Config{Endpoint: d.Endpoint, APIKey: key})
	must(t, err)
	if _, err := other.CreateSandbox(harness.Context(t), client.CreateSandboxRequest{Template: ref}); err == nil || !strings.Contains(err.Error(), "login refused") {
		t.Errorf("a team without the grant gets %v", err)
	}
}
