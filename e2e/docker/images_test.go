package docker

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
	it "github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestAUserPullsTagsListsAndRemovesImages(t *testing.T) {
	e := startEndpoint(t, client.RoleUser)
	img := it.Image{Layers: []it.Layer{it.Gzip(it.Tar(it.File("data", 0o644, "tagged")))}, Env: []string{"B=2", "A=1"}, Workdir: "/srv"}
	name, digest := publish("team/tagged:1", img), img.Manifest().Digest()

	wantFailure(t, e.docker(t, "image", "inspect", name), "No such image")
	wantFailure(t, e.docker(t, "pull", name+"0"), "not found")
	wantFailure(t, e.docker(t, "pull", "--platform", "linux/arm64", name), "linux/arm64")
	for _, want := range []string{"layer 1 of 1: converted\nDigest: " + digest + "\nStatus: Downloaded newer image", "Status: Image is up to date"} {
		if got := e.docker(t, "pull", name).OK(t); !strings.Contains(got, want) {
			t.Errorf("the pull printed %q, want %q", got, want)
		}
	}
	e.docker(t, "tag", name, "short").OK(t)
	wantEqual(t, "the image by a short ID", e.docker(t, "inspect", "-f", "{{.Id}} {{.RepoTags}} {{.Config.Env}} {{.Config.WorkingDir}}", digest[7:19]).OK(t),
		digest+" ["+name+" short:latest] [B=2 A=1] /srv")
	wantEqual(t, "a filtered list", e.docker(t, "images", "--format", "{{.Repository}} {{.ID}}", "sho*").OK(t), "short "+digest[7:19])

	wantFailure(t, e.docker(t, "rmi", digest), "multiple repositories")
	wantEqual(t, "removing one tag", e.docker(t, "rmi", name).OK(t), "Untagged: "+name)
	if got := e.docker(t, "rmi", "short").OK(t); !strings.HasSuffix(got, "Deleted: "+digest) {
		t.Errorf("removing the last tag printed %q", got)
	}
	wantFailure(t, e.docker(t, "inspect", digest), "No such object")

	build := e.command(t, "build", "-")
	build.Stdin = strings.NewReader("FROM scratch\nENV A=1")
	wantFailure(t, harness.Exec(t, build), `role "operator"`)
	wantFailure(t, e.docker(t, "network", "create", "pair"), "no networks between containers")
	e.docker(t, "info").OK(t)
	e.docker(t, "version").OK(t)
}

func TestCommitsAndBuildsLieOnEachOther(t *testing.T) {
	testsize.OnlyFull(t, "it boots four machines")
	e, dir := startEndpoint(t, client.RoleOperator), t.TempDir()
	e.docker(t, "run", "--name", "first", "-e", "FROM_RUN=1", "-w", "/work", busybox(t), "sh", "-c", "echo committed > /note; echo old output").OK(t)
	e.docker(t, "commit", "-c", "ENV FROM_CHANGE=2", "-c", `CMD cat /note; echo $FROM_RUN $FROM_CHANGE $PWD`, "first", "saved:1").OK(t)
	e.docker(t, "rm", "first").OK(t)
	wantEqual(t, "a container of the commit", e.docker(t, "run", "--rm", "saved:1").OK(t), "committed\n1 2 /work")

	must(t, os.WriteFile(filepath.Join(dir, "file"), []byte("copied\n"), 0o644))
	must(t, os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte(`FROM saved:1
ARG WORD
COPY file .
RUN echo $WORD $FROM_CHANGE >> file
USER ann
ENTRYPOINT ["sh", "-c", "cat /note file; id -un; echo $0"]
CMD ["default"]
`), 0o644))
	build := []string{"build", "--memory", "256m", "--build-arg", "WORD=built", "--label", "job=7", "-t", "app", dir}
	if log := e.docker(t, build...).OK(t); !strings.Contains(log, "Successfully tagged app:latest") {
		t.Errorf("the build printed %q", log)
	}
	wantEqual(t, "a container of the build", e.docker(t, "run", "--name", "second", "app").OK(t), "committed\ncopied\nbuilt 2\nann\ndefault")
	wantEqual(t, "the same build again", e.docker(t, append(build, "-q")...).OK(t), e.docker(t, "images", "-q", "--no-trunc", "-f", "label=job=7").OK(t))

	broken := e.command(t, "build", "--memory", "256m", "-t", "app", "-")
	broken.Stdin = strings.NewReader("FROM app\nRUN echo the cause; exit 5")
	wantFailure(t, harness.Exec(t, broken), "the cause")
	e.docker(t, "image", "prune", "-f").OK(t)

	wantFailure(t, e.docker(t, "rmi", "app"), "container second is using")
	e.docker(t, "rmi", "-f", "app", "saved:1").OK(t)
	for _, template := range ensure.Value(e.Client.Templates(harness.Context(t))) {
		if strings.Contains(template.Spec.Dockerfile, "$WORD") || strings.Contains(template.Spec.Dockerfile, "the cause") {
			t.Errorf("template %s is left", template.Spec.Name)
		}
	}
	wantEqual(t, "the snapshots that are left", len(ensure.Value(e.Client.Snapshots(harness.Context(t), client.SnapshotFilter{})).Items), 0)
}
