package e2e

import (
	"bytes"
	"cmp"
	"fmt"
	"image/png"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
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
	packages, err := os.ReadFile(debian.Layer(list))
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

// runSDKProgram runs a program of the repository in a directory.
func runSDKProgram(t *testing.T, d *harness.Dev, dir, program string, args ...string) harness.Result {
	t.Helper()
	cmd := d.Command(t, sdkInterpreter(t, program), append([]string{filepath.Join(harness.Root(t), program)}, args...)...)
	cmd.Dir = dir
	return harness.Exec(t, cmd)
}

// runProgram runs a program of the repository in the working directory, and returns its output.
func (tf terraformDir) runProgram(t *testing.T, program string) string {
	t.Helper()
	out := runSDKProgram(t, tf.dev, tf.dir, program).OK(t)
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

func TestExampleEvaluation(t *testing.T) {
	testsize.OnlyFull(t, "it converts and boots three images")
	d, registry, dir := harness.Shared(t), startDockerRegistry(t, false), t.TempDir()
	tasks := strings.ReplaceAll(textOf(t, harness.Root(t), "examples/evaluation/tasks.jsonl"), `"image": "`, `"image": "`+registry.host+"/")
	must(t, os.WriteFile(filepath.Join(dir, "tasks.jsonl"), []byte(tasks), 0o600))
	var applets []it.Entry
	for _, name := range strings.Fields("find mkdir rm sed sort touch xargs") {
		applets = append(applets, it.Symlink("bin/"+name, "busybox"))
	}
	shared := compressed(busyboxLayer(t), it.Tar(applets...))
	push := func(name string) {
		own := it.Plain(it.Tar(it.File("name", 0o644, name)))
		registry.push(t, d, name, it.Image{Layers: append(slices.Clip(shared), own), Workdir: "/work"}.Manifest())
	}
	evaluate := func(wantCode int, want ...string) {
		t.Helper()
		got := runSDKProgram(t, d, dir, "examples/evaluation/main.py", "tasks.jsonl")
		lines := strings.Split(strings.TrimSpace(got.Stdout), "\n")
		slices.Sort(lines[:len(lines)-1])
		if got.Code != wantCode || !regexp.MustCompile("^"+strings.Join(want, "\n")+"$").MatchString(strings.Join(lines, "\n")) {
			t.Fatalf("got %+v, want exit code %d and the lines %q", got, wantCode, want)
		}
	}
	before := listed(t, d)

	// A missing image is not a grade, and the next run does that task alone.
	push("alpine:3.21")
	push("debian:12-slim")
	evaluate(1, "error prune-logs .*not found.*", "fail  sort-wrongly exit code 1", "pass  mend-script", "pass  sort",
		"2 passed, 1 failed, 1 not graded")
	push("busybox:1.37")
	evaluate(0, "pass  prune-logs", "3 passed, 1 failed, 0 not graded")

	wantEqual(t, "downloads of the layer that the images share", registry.downloadsOf(shared[0]), 1)
	wantEqual(t, "the sandboxes", fmt.Sprint(listed(t, d)), fmt.Sprint(before))
}

func TestExampleRollout(t *testing.T) {
	testsize.OnlyFull(t, "it makes six forks")
	d := harness.Shared(t)
	held := func() string {
		snapshots, err := d.Client.Snapshots(harness.Context(t), client.SnapshotFilter{})
		must(t, err)
		return fmt.Sprint(listed(t, d), len(snapshots.Items))
	}
	before := held()
	out := runSDKProgram(t, d, t.TempDir(), "examples/rollout/main.py").OK(t)
	if !strings.Contains(textOf(t, harness.Root(t), "examples/rollout/README.md"), "```\n"+out+"\n```") {
		t.Errorf("the README shows another output than\n%s", out)
	}
	wantEqual(t, "the sandboxes and the number of snapshots", held(), before)
}
