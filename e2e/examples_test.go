package e2e

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"image/png"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/internal/assetdir"
	"github.com/warren-vm/warren/internal/harness"
	it "github.com/warren-vm/warren/internal/harness/imagetest"
	"github.com/warren-vm/warren/internal/harness/testsize"
)

// exampleDir returns a working directory that holds an example's configuration.
func exampleDir(t *testing.T, name string) terraformDir {
	t.Helper()
	example := filepath.Join(harness.Root(t), "examples", name)
	config, err := os.ReadFile(filepath.Join(example, "main.tf"))
	must(t, err)
	tf := newTerraformDir(t, string(config))
	must(t, os.CopyFS(filepath.Join(tf.dir, "template"), os.DirFS(filepath.Join(example, "template"))))
	return tf
}

func TestTheExamplesPlan(t *testing.T) {
	for _, name := range []string{"code-interpreter", "chromium", "postgres"} {
		if plan := exampleDir(t, name).run(t, "plan").OK(t); !strings.Contains(plan, "1 to add") {
			t.Errorf("the plan of %s is\n%s", name, plan)
		}
	}
}

// applyExample builds an example's template, on an image that has its packages already.
func applyExample(t *testing.T, name string) terraformDir {
	t.Helper()
	testsize.OnlyFull(t, "it runs a large program under emulation")
	tf := exampleDir(t, name)
	debian := assetdir.DebianIn(cmp.Or(os.Getenv("WARREN_ASSETS_DIR"), assetdir.Default))
	list, err := os.ReadFile(filepath.Join(tf.dir, "template", "packages.txt"))
	must(t, err)
	packages, err := os.ReadFile(filepath.Join(string(debian), "layers", fmt.Sprintf("%x.tar", sha256.Sum256(list))))
	if err != nil {
		t.Fatalf("%v: run `sudo scripts/deps.sh examples`", err)
	}
	base, err := it.TarOfDisk(debian.BaseImage())
	must(t, err)
	image := it.Image{Layers: []it.Layer{it.Plain(base), it.Plain(packages)}}
	variable := "-var=packages=" + startDockerRegistry(t, false).push(t, tf.dev, name+":1", image.Manifest())
	t.Cleanup(func() { tf.run(t, "destroy", "-auto-approve", variable).OK(t) })
	tf.run(t, "apply", "-auto-approve", variable).OK(t)
	return tf
}

// sdkInterpreter returns what runs a program on the published SDKs.
func sdkInterpreter(t *testing.T, program string) string {
	return filepath.Join(harness.Root(t), map[string]string{".py": ".tools/venv/bin/python", ".ts": ".tools/bin/node"}[filepath.Ext(program)])
}

// runProgram runs a program of the repository in the working directory, and returns its output.
func (tf terraformDir) runProgram(t *testing.T, program string) string {
	t.Helper()
	cmd := tf.dev.Command(t, sdkInterpreter(t, program), filepath.Join(harness.Root(t), program))
	cmd.Dir = tf.dir
	out := harness.Exec(t, cmd).OK(t)
	t.Log(out)
	return out
}

// wantPicture checks that a file is a PNG, and not a blank one.
func wantPicture(t *testing.T, path string) {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	picture, err := png.Decode(bytes.NewReader(data))
	must(t, err)
	for y := range picture.Bounds().Dy() {
		for x := range picture.Bounds().Dx() {
			if picture.At(x, y) != picture.At(0, 0) {
				return
			}
		}
	}
	t.Errorf("%s has one color", path)
}

func TestExampleCodeInterpreter(t *testing.T) {
	tf := applyExample(t, "code-interpreter")
	wantEqual(t, "the output", tf.runProgram(t, "examples/code-interpreter/main.py"),
		"sum: 285\nIndexError: list index out of range\nwrote squares.png")
	wantPicture(t, filepath.Join(tf.dir, "squares.png"))
	for _, program := range []string{"e2e/sdk/interpreter.py", "e2e/sdk/interpreter.ts"} {
		if !strings.HasSuffix(tf.runProgram(t, program), "done") {
			t.Errorf("%s stopped early", program)
		}
	}
}

func TestExampleChromium(t *testing.T) {
	tf := applyExample(t, "chromium")
	wantEqual(t, "the output", tf.runProgram(t, "examples/chromium/main.ts"),
		"the fork's cart: bread, cheese\nthe parent's cart: bread, jam")
	wantPicture(t, filepath.Join(tf.dir, "cart.png"))
}

func TestExamplePostgres(t *testing.T) {
	out := applyExample(t, "postgres").runProgram(t, "examples/postgres/main.py")
	wantEqual(t, "the children that pass", strings.Count(out, "passes pg_amcheck"), 4)
}
