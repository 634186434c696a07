package controlplane_test

import (
	"bytes"
	"encoding/base64"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// dockerfile returns a request for the template "web", whose lines follow FROM.
func dockerfile(lines ...string) client.BuildRequest {
	return client.BuildRequest{Spec: client.TemplateSpec{Name: "web", Dockerfile: "FROM template:base\n" + strings.Join(lines, "\n")}}
}

// stepsOf builds, and returns the steps that the host was given to do.
func (c *cluster) stepsOf(req client.BuildRequest) (steps []hostrpc.Step) {
	c.t.Helper()
	before := len(c.host.Builds())
	if b := c.await(must(c.StartBuild(c.ctx, req))); b.Status != client.BuildReady {
		c.t.Fatalf("the build is %+v", b)
	}
	for _, build := range c.host.Builds()[before:] {
		for _, step := range build.Steps {
			if !step.Empty() {
				steps = append(steps, step)
			}
		}
	}
	return steps
}

func TestASecretReachesOnlyItsStepAndIsNeverStored(t *testing.T) {
	c := startCluster(t)
	value := []byte("the-value-of-a-secret")
	req := dockerfile("RUN first", "RUN --mount=type=secret,id=key second")
	c.stepsOf(req)
	req.Secrets = map[string][]byte{"key": value}
	if steps := c.stepsOf(req); len(steps) != 1 || !bytes.Equal(steps[0].Run.Mounts[0].Secret, value) {
		t.Fatalf("once the secret is given, the host gets %+v", steps)
	}
	req.Secrets["key"] = append(value, '2')
	if steps := c.stepsOf(req); len(steps) != 0 {
		t.Errorf("another value makes the host run %+v", steps)
	}

	// A build that outlives its leader must not go on as if the secret had never been given.
	req.NoCache = true
	reached, release := c.holdReply(string(hostrpc.Build))
	template := must(c.StartBuild(c.ctx, req))
	<-reached
	c.restart()
	release()
	if b := c.await(template); !strings.Contains(b.Failure, `line 3 (RUN --mount=type=secret,id=key second) failed: the secret "key" is never stored`) {
		t.Errorf("after a restart the build is %+v", b)
	}

	c.stop()
	sawRecipe := false
	check(t, filepath.WalkDir(c.dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		data, err := os.ReadFile(path)
		if bytes.Contains(data, value) || bytes.Contains(data, base64.StdEncoding.AppendEncode(nil, value)) {
			t.Errorf("%s holds the secret", path)
		}
		sawRecipe = sawRecipe || bytes.Contains(data, []byte("id=key second"))
		return err
	}))
	if c.start(); !sawRecipe {
		t.Error("no file holds the recipe in plain text, so the search for the secret shows nothing")
	}
}

func TestACacheMountContinuesFromTheLastStepThatUsedIt(t *testing.T) {
	c := startCluster(t)
	const cached = "RUN --mount=type=cache,target=/c "
	latest := func(step hostrpc.Step) string { return step.Run.Mounts[0].Latest }
	first := c.stepsOf(dockerfile(cached+"a", cached+"b"))
	if len(first) != 3 || latest(first[0]) != "" || latest(first[1]) != "" || !first[2].DropCaches {
		t.Fatalf("the first build runs %+v", first)
	}
	appended := c.stepsOf(dockerfile(cached+"a", cached+"b", cached+"c"))
	if latest(appended[0]) != "" {
		t.Error("a cache was copied to a disk that has it")
	}
	changed := c.stepsOf(dockerfile(cached+"x", cached+"y", "RUN --mount=type=cache,target=/other z"))
	if latest(changed[0]) != appended[0].Capture || latest(changed[1]) != "" || latest(changed[2]) != "" {
		t.Errorf("a changed build continues from %q, %q and %q, want only %q", latest(changed[0]), latest(changed[1]), latest(changed[2]), appended[0].Capture)
	}
	req := dockerfile(cached+"p", "FROM template:base", "COPY --from=0 /a /a", cached+"q")
	req.NoCache = true
	if anew := c.stepsOf(req); latest(anew[0]) != "" || latest(anew[2]) != anew[0].Capture {
		t.Errorf("without the cache, two stages continue from %q and %q, want only the second from %q", latest(anew[0]), latest(anew[2]), anew[0].Capture)
	}
	check(t, c.DeleteTemplate(c.ctx, "web"))
	c.awaitStored(1)
}

func TestABindMountsFilesAreInTheKeyAndProxiesAreNot(t *testing.T) {
	c := startCluster(t)
	req := dockerfile("RUN --mount=target=/src make")
	for i, round := range []struct{ upload, files, proxy, ran string }{{"h1", "one", "p1", "p1"}, {"h2", "one", "p2", ""}, {"h3", "two", "p3", "p3"}} {
		check(t, c.Upload(c.ctx, round.upload, strings.NewReader(round.files)))
		req.Spec.Context, req.Spec.BuildArgs = round.upload, map[string]string{"HTTP_PROXY": round.proxy}
		ran := ""
		for _, step := range c.stepsOf(req) {
			ran += step.Defaults.Env["http_proxy"]
		}
		if ran != round.ran {
			t.Errorf("round %d ran with the proxy %q, want %q", i, ran, round.ran)
		}
	}
}

func TestOnlyAChecksumSparesACachedStepItsDownload(t *testing.T) {
	c := startCluster(t)
	req := dockerfile("ADD https://a.test/moving /", "ADD --checksum=sha256:"+strings.Repeat("0", 64)+" https://b.test/fixed /")
	req.Secrets = map[string][]byte{"HTTP_AUTH_TOKEN_b.test": []byte("token\n")}
	for _, want := range []string{"moving() fixed(Bearer token) COPY COPY", "moving()"} {
		var did []string
		for _, step := range c.stepsOf(req) {
			if step.Fetch != nil {
				did = append(did, step.Fetch.Name+"("+step.Fetch.Authorization+")")
			} else {
				did = append(did, "COPY")
			}
		}
		if got := strings.Join(did, " "); got != want {
			t.Errorf("the host did %q, want %q", got, want)
		}
	}
	sb := c.create("web")
	c.wantGuest(sb, "base [https://a.test/moving] [https://b.test/fixed]", "")
	check(t, c.DeleteSandbox(c.ctx, sb.ID))
	check(t, c.DeleteTemplate(c.ctx, "web"))
	c.awaitStored(1)
}

func TestATemplatePassesOnItsShellAndItsTriggers(t *testing.T) {
	c := startCluster(t)
	c.stepsOf(dockerfile(`SHELL ["/bin/zsh", "-c"]`, "ONBUILD RUN trigger"))
	steps := c.stepsOf(client.BuildRequest{Spec: client.TemplateSpec{Name: "child", Dockerfile: "FROM template:web"}})
	if len(steps) != 1 || strings.Join(steps[0].Run.Argv, " ") != "/bin/zsh -c trigger" {
		t.Errorf("the child runs %+v", steps)
	}
}

func TestAnOlderHostsReadingOfADockerfileIsNeitherUsedNorCached(t *testing.T) {
	c := startCluster(t)
	if b, _ := c.rebuild(dockerfile("RUN a", "RUN old-release")); !strings.Contains(b.Failure, "finish the upgrade") {
		t.Errorf("the build is %+v", b)
	}
	if _, ran := c.rebuild(dockerfile("RUN a")); ran != "a" {
		t.Errorf("the next build ran %q", ran)
	}
}
