package docker

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
)

// reader follows the guide of one published client, in a directory of their own, with a key of the role user.
type reader struct {
	*endpoint
	dir, path string
}

// newReader takes the name of the client's Python environment, or none.
func newReader(t *testing.T, environment string) *reader {
	t.Helper()
	testsize.OnlyFull(t, "it runs a published client")
	needProgram(t, "docker")
	r := &reader{endpoint: startEndpoint(t, client.RoleUser), dir: t.TempDir(), path: os.Getenv("PATH")}
	if environment != "" {
		r.path = harness.PythonBin(t, environment) + ":" + r.path
	}
	return r
}

func textOf(t *testing.T, name string) string {
	t.Helper()
	return string(ensure.Value(os.ReadFile(filepath.Join(harness.Root(t), name))))
}

// codeIn returns a page's one block of code that holds the text, without its `pip install` lines, and
// with each of the old texts replaced by the new one after it.
func codeIn(t *testing.T, page, text string, oldNew ...string) string {
	t.Helper()
	var found []string
	for _, m := range regexp.MustCompile("(?s)```\\w+\n(.*?)```").FindAllStringSubmatch(textOf(t, page), -1) {
		if strings.Contains(m[1], text) {
			found = append(found, regexp.MustCompile(`(?m)^pip install .*\n`).ReplaceAllString(m[1], ""))
		}
	}
	if len(found) != 1 {
		t.Fatalf("%s has %d blocks with %q", page, len(found), text)
	}
	return strings.NewReplacer(oldNew...).Replace(found[0])
}

const guide = "docs/using/docker.md"

// run gives a program DOCKER_HOST, and nothing else that concerns Docker or Warren. It returns its output.
func (r *reader) run(t *testing.T, args ...string) string {
	t.Helper()
	cmd := r.client(t, "env", args...)
	cmd.Dir, cmd.Env = r.dir, []string{
		"DOCKER_HOST=" + r.Host, "PATH=" + r.path, "HOME=" + r.dir,
		"DO_NOT_TRACK=1", "HF_HUB_OFFLINE=1", "LITELLM_LOCAL_MODEL_COST_MAP=True", "AWS_EC2_METADATA_DISABLED=true",
	}
	return harness.Exec(t, cmd).OK(t)
}

func (r *reader) write(t *testing.T, name, content string) {
	t.Helper()
	must(t, os.WriteFile(filepath.Join(r.dir, name), []byte(content), 0o644))
}

// wantNoneLeft waits, because some clients remove their containers in the background.
func (r *reader) wantNoneLeft(t *testing.T) {
	t.Helper()
	harness.Eventually(t, func() error {
		page, err := r.Client.Sandboxes(harness.Context(t), client.SandboxFilter{})
		if err == nil && len(page.Items) > 0 {
			return fmt.Errorf("a sandbox is left, with %v", page.Items[0].Metadata)
		}
		return err
	})
}

// debianLayer is Warren's base disk, which has bash, git and Python.
var debianLayer = sync.OnceValue(func() imagetest.Layer {
	return imagetest.Plain(ensure.Value(imagetest.TarOfDisk(assetdir.DebianIn(cmp.Or(os.Getenv("WARREN_ASSETS_DIR"), assetdir.Default)).BaseImage())))
})

// layerOf returns a directory as a layer that puts it at a path, with root as its owner.
func layerOf(t *testing.T, dir, path string) imagetest.Layer {
	t.Helper()
	tar := exec.Command("tar", "--create", "--owner=0", "--group=0", "--hard-dereference", "--transform=s,^\\.,"+path+",S", "--directory", dir, ".")
	return imagetest.Plain(ensure.Value(tar.Output()))
}
