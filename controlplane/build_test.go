package controlplane_test

import (
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// rebuild builds a template and returns the commands that the host ran for it.
func (c *cluster) rebuild(req client.BuildRequest) (b client.Build, ran string) {
	before := len(c.host.Builds())
	b = c.await(must(c.StartBuild(c.ctx, req)))
	for _, build := range c.host.Builds()[before:] {
		for _, step := range build.Steps {
			if step.Run != nil {
				ran += " " + step.Run.Argv[len(step.Run.Argv)-1]
			} else if step.Copy != nil {
				ran += " COPY"
			}
		}
	}
	return b, strings.TrimSpace(ran)
}

func TestARebuildRunsOnlyFromTheChangedStep(t *testing.T) {
	c := startCluster(t)
	for i, round := range []struct {
		name, steps string
		noCache     bool
		ran         string
	}{
		{"web", "a b c", false, "a b c"},
		{"web", "a b c", false, ""},
		{"web", "a x c", false, "x c"},
		{"web", "a x c y fail", false, "y fail"},
		{"web", "a x c y z", false, "z"},
		{"other", "a b d", false, "d"},
		{"other", "a", true, "a"},
		{"web", "a b c", false, "b c"}, // its first step has run anew
	} {
		if i == 4 {
			c.restart()
		}
		b, ran := c.rebuild(client.BuildRequest{Spec: client.TemplateSpec{Name: round.name, Run: strings.Fields(round.steps)}, NoCache: round.noCache})
		if ran != round.ran {
			t.Errorf("round %d ran %q, want %q", i, ran, round.ran)
		}
		if b.Status == client.BuildReady {
			sb := c.create(round.name)
			c.wantGuest(sb, "base "+round.steps, "")
			check(t, c.DeleteSandbox(c.ctx, sb.ID))
		} else if !strings.Contains(round.steps, "fail") {
			t.Fatalf("round %d: %+v", i, b)
		}
	}
	check(t, c.DeleteTemplate(c.ctx, "web"))
	check(t, c.DeleteTemplate(c.ctx, "other"))
	c.awaitStored(1)
}

func TestADockerfilesStagesAndCopiesAreCachedByContent(t *testing.T) {
	c := startCluster(t)
	spec := client.TemplateSpec{Name: "web", Dockerfile: `FROM template:base AS unused
RUN fail
FROM template:base AS tools
RUN compile
FROM template:base
COPY --from=tools /bin /bin
RUN install
COPY . /app
`}
	for _, round := range []struct{ upload, files, ran string }{
		{"h1", "one", "compile COPY install COPY"}, {"h2", "one", ""}, {"h3", "two", "COPY"},
	} {
		check(t, c.Upload(c.ctx, round.upload, strings.NewReader(round.files)))
		spec.Context = round.upload
		if b, ran := c.rebuild(client.BuildRequest{Spec: spec}); ran != round.ran || b.Status != client.BuildReady {
			t.Fatalf("with %s the host ran %q, want %q: %+v", round.upload, ran, round.ran, b)
		}
		c.wantGuest(c.create("web"), "base [base compile] install ["+round.files+"]", "")
	}
	spec.Context = "absent"
	if b, _ := c.rebuild(client.BuildRequest{Spec: spec}); !strings.Contains(b.Failure, "line 8 (COPY . /app) failed: its files were not uploaded") {
		t.Errorf("without its context the build is %+v", b)
	}
	spec.Dockerfile += "RUN --device=gpu x\n"
	wantError(t, errOf(c.StartBuild(c.ctx, client.BuildRequest{Spec: spec})), client.ErrInvalid, "line 9")
}

func TestALogIsReadWhileItsBuildRunsAndAfterARestart(t *testing.T) {
	c := startCluster(t)
	c.build(client.TemplateSpec{Name: "web", Run: []string{"a"}})
	reached, release := c.holdReply(string(hostrpc.Build))
	template := must(c.StartBuild(c.ctx, client.BuildRequest{Spec: client.TemplateSpec{Name: "web", Run: []string{"a", "b"}}}))
	<-reached
	want := []string{`==> run step 1 ("a") is cached`, `==> run step 2 ("b")`, "b"}
	for range 2 {
		var lines []string
		b := must(c.FollowBuild(c.ctx, "web", template.Build.ID, func(line string) {
			if lines = append(lines, line); release != nil {
				release()
				release = nil
			}
		}))
		if b.Status != client.BuildReady || !slices.Equal(lines, want) {
			t.Errorf("the build is %s, with the log %q", b.Status, lines)
		}
		c.restart()
	}
}

type e2bBuild struct{ TemplateID, BuildID string }

type e2bStatus struct {
	Status     string
	LogEntries []struct{ Message, Step string }
	Reason     struct{ Message, Step string }
}

func (c *cluster) e2bReserve(body string) (b e2bBuild) {
	c.want(202, "POST", "/v3/templates", body).into(&b)
	return b
}

func (c *cluster) e2bStatus(b e2bBuild, offset int) (s e2bStatus) {
	c.want(200, "GET", fmt.Sprintf("/templates/%s/builds/%s/status?logsOffset=%d", b.TemplateID, b.BuildID, offset), "").into(&s)
	return s
}

func (b e2bBuild) path() string { return "/v2/templates/" + b.TemplateID + "/builds/" + b.BuildID }

func (c *cluster) e2bRun(t *testing.T, b e2bBuild, steps string) (s e2bStatus) {
	c.want(202, "POST", b.path(), `{"fromTemplate":"base","steps":[`+steps+`]}`)
	eventually(t, "the build ends", func() bool { s = c.e2bStatus(b, 0); return s.Status != "building" })
	return s
}

func TestE2BBuildsWithSignedUploads(t *testing.T) {
	c := startCluster(t)
	b := c.e2bReserve(`{"name":"web"}`)
	if s := c.e2bStatus(b, 0); s.Status != "waiting" {
		t.Errorf("before its steps the build is %+v", s)
	}
	var link struct {
		Present bool
		URL     string
	}
	files := "/templates/" + b.TemplateID + "/files/abc"
	c.want(201, "GET", files, "").into(&link)
	signed := must(url.Parse(link.URL)).RequestURI()
	c.want(403, "PUT", strings.Replace(signed, "key=k", "key=x", 1), "x", "X-API-Key", "")
	c.want(403, "PUT", strings.Replace(signed, "/abc", "/abd", 1), "x", "X-API-Key", "")
	absent := !link.Present
	c.want(200, "PUT", signed, "files", "X-API-Key", "")
	if c.want(201, "GET", files, "").into(&link); !absent || !link.Present {
		t.Errorf("absent before the upload: %v; present after it: %v", absent, link.Present)
	}

	c.want(400, "POST", b.path(), `{"fromImage":"x","fromImageRegistry":{"type":"aws"}}`)
	c.want(400, "POST", b.path(), `{"fromTemplate":"base","steps":[{"type":"MOUNT","args":["x"]}]}`)
	steps := `{"type":"COPY","args":["a","/a","",""],"filesHash":"abc","gzip":true},{"type":"RUN","args":["one"]}`
	s := c.e2bRun(t, b, steps)
	if rest := c.e2bStatus(b, 1); s.Status != "ready" || len(s.LogEntries) != 3 || len(rest.LogEntries) != 2 || len(c.e2bStatus(b, 3).LogEntries) != 0 {
		t.Errorf("the build is %+v, and from its second line %+v", s, rest)
	}
	c.want(409, "POST", b.path(), `{"fromTemplate":"base"}`)
	sb := c.create("web")
	if c.wantGuest(sb, "base [files] one", ""); sb.MemoryMB != 1024 {
		t.Errorf("the sandbox has %d MiB", sb.MemoryMB)
	}

	again := c.e2bReserve(`{"name":"web"}`)
	if s := c.e2bRun(t, again, steps+`,{"type":"RUN","args":["fail"]}`); again.TemplateID != b.TemplateID || s.Status != "error" || s.Reason.Step != "3" {
		t.Errorf("the second build is %+v", s)
	}
	c.wantGuest(c.create("web"), "base [files] one", "")
}

func TestE2BTagsNameBuilds(t *testing.T) {
	c := startCluster(t)
	one, two := c.e2bReserve(`{"name":"web:v1","tags":["stable"]}`), c.e2bReserve(`{"name":"web:v2"}`)
	c.e2bRun(t, two, `{"type":"RUN","args":["two"]}`)
	c.e2bRun(t, one, `{"type":"RUN","args":["one"]}`)
	want := func(ref, disk string) {
		t.Helper()
		sb := c.e2bCreate(`{"templateID":"` + ref + `"}`)
		c.wantGuest(sb.sandbox(), disk, "")
		c.want(204, "DELETE", sb.path(""), "")
	}
	want("web:stable", "base one")
	want(one.TemplateID+":v2", "base two")
	c.want(404, "POST", "/sandboxes", `{"templateID":"web"}`)

	c.want(201, "POST", "/templates/tags", `{"target":"web:v2","tags":["stable","default"]}`)
	want("web", "base two")
	want("default/web:stable", "base two")
	c.want(204, "DELETE", "/templates/tags", `{"name":"web","tags":["v2"]}`)
	var tags []struct{ Tag, BuildID string }
	c.want(200, "GET", "/templates/web/tags", "").into(&tags)
	if got := fmt.Sprint(tags); got != fmt.Sprintf("[{default %s} {stable %[1]s} {v1 %s}]", two.BuildID, one.BuildID) {
		t.Errorf("the tags are %s", got)
	}
	for _, name := range []string{":x", "x:", "a b", "x:y:z"} {
		c.want(400, "POST", "/v3/templates", `{"name":"`+name+`"}`)
	}
	c.want(404, "POST", "/templates/tags", `{"target":"web:v2","tags":["x"]}`)
	c.want(400, "PATCH", "/v2/templates/web", `{"public":true}`)

	var listed []struct{ Aliases []string }
	if c.want(200, "GET", "/templates", "").into(&listed); fmt.Sprint(listed) != "[{[web]}]" {
		t.Errorf("the templates are %v", listed)
	}
	c.want(200, "GET", "/templates/aliases/web", "")
	c.want(204, "DELETE", "/templates/"+one.TemplateID, "")
	c.want(404, "GET", "/templates/aliases/web", "")
	c.awaitStored(1)
}
