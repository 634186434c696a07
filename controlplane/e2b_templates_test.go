package controlplane_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func runStep(command string) string { return `{"type":"RUN","args":["` + command + `"]}` }

func (c *cluster) wantCreateRefused(ref string, status int, texts ...string) {
	c.t.Helper()
	res := c.want(status, http.MethodPost, "/v2/sandboxes", `{"templateID":"`+ref+`"}`)
	for _, text := range texts {
		if !strings.Contains(res.body, text) {
			c.t.Errorf("%s: got %s, want %q", ref, res.body, text)
		}
	}
}

func TestASandboxStartsFromTheBuildThatItsNameGives(t *testing.T) {
	c := startCluster(t)
	want := func(ref, disk string) {
		t.Helper()
		c.wantGuest(c.e2bCreate(`{"templateID":"`+ref+`"}`).sandbox(), disk, "")
	}
	one, twin := c.e2bReserve(`{"name":"web:v1"}`), c.e2bReserve(`{"name":"web:v1"}`)
	c.wantCreateRefused("web:"+one.BuildID, 404, "does not exist", "waiting for its steps")

	reached, release := c.holdReply(string(hostrpc.Build))
	steps := `{"fromTemplate":"base","steps":[` + runStep("one") + `]}`
	c.want(202, "POST", one.path(), steps)
	<-reached
	c.wantCreateRefused("web:"+one.BuildID, 404, "does not exist", "still running")
	if tags := c.want(200, "GET", "/templates/web/tags", "").body; !strings.Contains(tags, one.BuildID) {
		t.Errorf("the tags of a template that is being built are %s", tags)
	}
	// A second client asks for the same build, and the first must still get one.
	c.want(202, "POST", twin.path(), steps)
	release()
	eventually(t, "the first client's build is ready", func() bool { return c.e2bStatus(one, 0).Status == "ready" })
	want("web:"+twin.BuildID, "base one")

	two, failed := c.e2bReserve(`{"name":"web"}`), c.e2bReserve(`{"name":"web:v1"}`)
	c.e2bRun(t, two, runStep("two"))
	c.e2bRun(t, failed, runStep("fail"))
	want("web:"+one.BuildID, "base one")
	want("default/web:"+two.BuildID, "base two")
	want(two.TemplateID+":"+two.BuildID, "base two")
	c.wantGuest(c.e2bCreate(`{"templateID":"web:`+one.BuildID+`","cpuCount":3}`).sandbox(), "base one", "")
	c.wantCreateRefused("web:"+failed.BuildID, 404, "does not exist", "failed")
	c.wantCreateRefused("base:"+two.BuildID, 404, "no such build")

	c.want(201, "POST", "/templates/tags", `{"target":"web:`+one.BuildID+`","tags":["default"]}`)
	want("web", "base one")
	c.wantCreateRefused("web:"+two.BuildID, 404, "no such build")
}

func TestEveryFullQuotaHasTheWordsOnWhichHarborWaits(t *testing.T) {
	const words = "maximum number of concurrent"
	c := startCluster(t)
	c.pool(client.PoolSpec{MaxSandboxes: 1})
	c.create("web")
	c.wantCreateRefused("web", 429, words, "pool")
	const disk = hostrpc.BaseDiskMiB
	for what, quota := range map[string]client.Resources{
		"running sandboxes": {Sandboxes: 1}, "CPUs": {CPUCount: 2}, "MiB of memory": {MemoryMB: 512}, "MiB of disk": {DiskMB: 2 * disk},
	} {
		c.setQuota(quota)
		c.wantCreateRefused("base", 429, words, what, `"error_code":"quota"`)
	}
	// The template alone leaves no room, so waiting would not help.
	c.setQuota(client.Resources{DiskMB: 2*disk - 1})
	c.wantCreateRefused("base", 403, "MiB of disk")
	c.setQuota(client.Resources{})
	c.host.SetMemoryShort(true)
	c.wantCreateRefused("base", 429, words)
}

func TestE2BListsTemplatesAndBuilds(t *testing.T) {
	c := startCluster(t)
	ready, failed := c.e2bReserve(`{"name":"web:v1","tags":["stable"],"cpuCount":1,"maxCpuCount":4,"maxMemoryMB":2048}`), c.e2bReserve(`{"name":"web"}`)
	c.e2bRun(t, ready, runStep("one"))
	c.e2bRun(t, failed, runStep("fail"))
	waiting := c.e2bReserve(`{"name":"web:v2"}`)
	other := c.build(client.TemplateSpec{Name: "other"})

	type item struct {
		BuildID, Status, BuildStatus string
		CPUCount                     int
		Tags                         []string
	}
	want := func(path string, want ...item) {
		t.Helper()
		var got []item
		for token, more := "", true; more; more = token != "" {
			var items []item
			res := c.want(200, "GET", path+"limit=1&nextToken="+token, "")
			res.into(&items)
			got, token = append(got, items...), res.header.Get("X-Next-Token")
		}
		if fmt.Sprint(got) != fmt.Sprint(want) {
			t.Errorf("%s gives\n%v, want\n%v", path, got, want)
		}
	}
	builds := []item{{waiting.BuildID, "waiting", "", 2, nil}, {failed.BuildID, "error", "", 2, nil}, {ready.BuildID, "ready", "", 1, []string{"stable", "v1"}}}
	want("/templates/web/builds?", builds...)
	want("/templates/web/builds?statuses=error,ready&", builds[1:]...)
	want("/templates/web/builds?tags=stable,v2&", builds[2])
	want("/templates/web/builds?tags=default&")
	want("/v2/templates?", item{other.Build.ID, "", "ready", 2, nil}, item{ready.BuildID, "", "waiting", 1, nil})
	for _, path := range []string{"/v2/templates", "/templates/web/builds"} {
		if body := c.want(200, "GET", path, "").body; strings.Count(body, "maxCpuCount") != 1 || !strings.Contains(body, `"maxCpuCount":4,"maxMemoryMB":2048`) {
			t.Errorf("%s does not show the greatest size of just one build: %s", path, body)
		}
	}
	c.want(400, "GET", "/templates/web/builds?statuses=done", "")
	c.want(400, "GET", "/v2/templates/web:v1", "")
	c.want(404, "GET", "/v2/templates/absent", "")

	listed := must(c.Templates(c.ctx))[2].Tags
	if len(listed) != 2 || listed[1].Spec.Name != "web:v1" || listed[1].Effective.CPUCount != 1 || listed[0].UpdatedAt.IsZero() {
		t.Fatalf("Warren's own listing has the tags %+v", listed)
	}
	if log := must(c.Build(c.ctx, listed[1].ID, listed[1].Build.ID)).Log; !strings.HasSuffix(log, "\none\n") {
		t.Errorf("the tag's build has the log %q", log)
	}

	for name, want := range map[string]string{"web": "error ", "other": "ready " + other.Build.ID} {
		var detail struct {
			BuildStatus  string
			DefaultBuild item
		}
		if c.want(200, "GET", "/v2/templates/"+name, "").into(&detail); detail.BuildStatus+" "+detail.DefaultBuild.BuildID != want {
			t.Errorf("%s is %+v, want %s", name, detail, want)
		}
	}
}
