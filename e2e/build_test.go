package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/terraform-plugin-testing/helper/resource"
	"github.com/hashicorp/terraform-plugin-testing/plancheck"
	"github.com/hashicorp/terraform-plugin-testing/terraform"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
)

func writeFiles(t *testing.T, dir string, files map[string]string) {
	t.Helper()
	for name, content := range files {
		must(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
}

// warrenBuild runs `warren build`, and returns its log and what a script prints in a new sandbox.
func warrenBuild(t *testing.T, d *harness.Dev, name, dir, script string, flags ...string) (log, out string) {
	t.Helper()
	result := d.Warren(t, append([]string{"build", dir, "--name", name, "--cpus", "1", "--memory", "256"}, flags...)...)
	result.OK(t)
	sb := d.Create(t, client.CreateSandboxRequest{Template: name})
	defer sb.Delete(t)
	return result.Stderr, sb.Sh(t, script)
}

func deleteTemplateLater(t *testing.T, d *harness.Dev, name string) {
	t.Cleanup(func() { must(t, d.Client.DeleteTemplate(harness.Context(t), name)) })
}

// The first build is of an untidy Dockerfile and the second of a clean one, so the cache shows that
// they mean the same.
func TestARebuildRunsOnlyFromTheChangedStep(t *testing.T) {
	d, dir := harness.Shared(t), t.TempDir()
	const clean = `FROM template:base
USER root
ARG WORD=default
ENV GREETING="hello $WORD" PATH=/app:$PATH
WORKDIR /app
COPY --chown=user lib lib
RUN <<END
cat /proc/sys/kernel/random/uuid > first
mkdir /run/kept
head -c 2000000 /dev/zero > /run/kept/large
mount -t tmpfs step /mnt; echo 7 > /proc/sys/vm/swappiness; touch /dev/shm/left
sleep 1000 &
END
COPY main.txt .
RUN cat /proc/sys/kernel/random/uuid > last && ! pgrep sleep
USER user
`
	untidy := strings.NewReplacer("FROM", "\uFEFFfrom", "RUN", "run", "COPY", "Copy", " && ", " \\\r\n&& ", "\n", "\r\n").Replace(clean)
	writeFiles(t, dir, map[string]string{"Dockerfile": untidy, ".dockerignore": "**/*.key\r\n", "lib/a": "A", "lib/secret.key": "1", "main.txt": "one"})
	const probe = `echo "$(cat first),$(cat last),$(cat main.txt),$(stat -c %U:%n lib/* /run/kept | xargs),$GREETING,$WORD,$(id -un),$PWD,${PATH%%:*}"\
",$(wc -c < /run/kept/large),$(grep -c ^step /proc/mounts),$(grep -cx 7 /proc/sys/vm/swappiness),$(ls /dev/shm)"`
	const rest = "user:lib/a root:/run/kept,hello world,,user,/app,/app,2000000,0,0,"

	log, out := warrenBuild(t, d, "rebuilt", dir, probe, "--build-arg", "WORD=world")
	deleteTemplateLater(t, d, "rebuilt")
	before := strings.SplitN(out, ",", 3)
	wantEqual(t, "the first build", before[2], "one,"+rest)
	if strings.Count(log, "boots again") != 1 || !strings.Contains(log, "changed files in /dev, kernel settings, mounts.") {
		t.Errorf("only one step should make the guest boot again:\n%s", log)
	}

	writeFiles(t, dir, map[string]string{"Dockerfile": clean, "lib/secret.key": "2", "main.txt": "two"})
	log, out = warrenBuild(t, d, "rebuilt", dir, probe, "--build-arg", "WORD=world")
	after := strings.SplitN(out, ",", 3)
	wantEqual(t, "the second build", after[2], "two,"+rest)
	if after[0] != before[0] || after[1] == before[1] || strings.Count(log, "is cached") != 3 {
		t.Errorf("the steps wrote %q and then %q, with the log\n%s", before[:2], after[:2], log)
	}

	writeFiles(t, dir, map[string]string{"Dockerfile": clean + "COPY lib/secret.key /\n"})
	if got := d.Warren(t, "build", dir, "--name", "rebuilt"); got.Code != 1 || !strings.Contains(got.Stderr, `line 17 (COPY lib/secret.key /) failed: the source "lib/secret.key" was not found`) {
		t.Errorf("copying an ignored file gives %+v", got)
	}
}

func TestAStageCopiesIntoAnImageWithoutAShell(t *testing.T) {
	testsize.OnlyFull(t, "it boots five guests")
	d, dir, registry := harness.Shared(t), t.TempDir(), startDockerRegistry(t, false)
	busybox := registry.push(t, d, "busybox:1", it.Image{Layers: []it.Layer{it.Gzip(busyboxLayer(t))}}.Manifest())
	bare := registry.push(t, d, "bare:1", it.Image{Layers: []it.Layer{it.Gzip(it.Tar(it.File("own", 0o644, "own\n")))}}.Manifest())
	writeFiles(t, dir, map[string]string{"data.tar": string(it.Tar(it.File("d/packed", 0o644, "packed\n"))), "Dockerfile": fmt.Sprintf(`FROM %s AS tools
RUN <<END
#!/bin/sh
echo made > /made; busybox chown 7:8 /made
END
FROM scratch AS files
COPY data.tar /lib/
FROM %s
COPY --from=files / /files
ADD data.tar /
COPY <<END /note
note
END
COPY --from=tools /bin /made /bin/
`, busybox, bare)})
	_, out := warrenBuild(t, d, "staged", dir, "cat /own /d/packed /note /bin/made; busybox stat -c '%u:%g %h' /bin/made /bin/sh; busybox find /files")
	deleteTemplateLater(t, d, "staged")
	wantEqual(t, "the files", out, "own\npacked\nnote\nmade\n7:8 1\n0:0 5\n/files\n/files/lib\n/files/lib/data.tar")
}

// The programs use the published SDKs. The one in Python starts from an image that has no accounts.
func TestPublishedSDKsBuildTemplates(t *testing.T) {
	testsize.OnlyFull(t, "it boots a guest for each SDK")
	for name, run := range map[string]struct{ interpreter, program string }{
		"Python":     {".tools/venv/bin/python", "e2e/sdk/build.py"},
		"JavaScript": {".tools/bin/node", "e2e/sdk/build.ts"},
	} {
		t.Run(name, func(t *testing.T) {
			d, dir, registry := harness.Shared(t), t.TempDir(), startDockerRegistry(t, false)
			interpreter := filepath.Join(harness.Root(t), run.interpreter)
			if _, err := os.Stat(interpreter); err != nil && harness.Lab() {
				t.Skipf("the lab has no %s", run.interpreter)
			}
			image := registry.push(t, d, "busybox:1", it.Image{Layers: []it.Layer{it.Gzip(busyboxLayer(t))}}.Manifest())
			writeFiles(t, dir, map[string]string{"src/a.txt": "A", "src/deep/b.txt": "B", "src/c.bin": "C"})
			out := harness.Exec(t, d.Command(t, interpreter, filepath.Join(harness.Root(t), run.program), dir, image)).OK(t)
			if !strings.HasSuffix(out, "done") {
				t.Errorf("the program stopped early:\n%s", out)
			}
			deleteTemplateLater(t, d, "from-sdk")
		})
	}
}

func TestTerraformBuildsADockerfileAgainWhenItsContextChanges(t *testing.T) {
	testsize.OnlyFull(t, "it builds twice")
	d, dir := terraformCluster(t), t.TempDir()
	config := fmt.Sprintf(`resource "warren_template" "t" {
		name       = "tf-dockerfile"
		cpu_count  = 1
		memory_mb  = 256
		dockerfile = "FROM template:base\nARG DIR\nCOPY word $DIR/\n"
		build_args = { DIR = "/srv" }
		context    = %q
	}`, dir)
	step := func(files map[string]string, action plancheck.ResourceActionType, want string) resource.TestStep {
		return resource.TestStep{
			PreConfig: func() { writeFiles(t, dir, files) }, Config: config, ConfigPlanChecks: terraformPlans("warren_template.t", action),
			Check: func(*terraform.State) error {
				sb := d.Create(t, client.CreateSandboxRequest{Template: "tf-dockerfile"})
				defer sb.Delete(t)
				wantEqual(t, "the copied file", sb.Sh(t, "cat /srv/word"), want)
				return nil
			},
		}
	}
	terraformSteps(t, func() error { return terraformGone(d.Client.Template(harness.Context(t), "tf-dockerfile")) },
		step(map[string]string{"word": "one", ".dockerignore": "*.log"}, plancheck.ResourceActionCreate, "one"),
		step(map[string]string{"a.log": "ignored"}, plancheck.ResourceActionNoop, "one"),
		step(map[string]string{"word": "two"}, plancheck.ResourceActionUpdate, "two"),
	)
}
