package controlplane_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const dataSet = "registry.example/data:1"

func (c *cluster) lastBuild() hostrpc.BuildRequest {
	builds := c.host.Builds()
	return builds[len(builds)-1]
}

func TestDrivesAreAttachedOnceAndArePartOfTheCachesKeys(t *testing.T) {
	c := startCluster(t)
	c.store.Publish(dataSet, imageOf("first"))
	spec := client.TemplateSpec{Name: "t", Run: []string{"one"}, Drives: []client.Drive{{Image: dataSet, Path: "/data", ReadOnly: true}}}
	rebuild := func(wantDrives, wantSteps int) {
		t.Helper()
		if b := c.await(must(c.UpdateTemplate(c.ctx, spec.Name, spec))); b.Status != client.BuildReady {
			t.Fatal(b.Failure)
		}
		if req := c.lastBuild(); len(req.Drives) != wantDrives || len(req.Steps) != wantSteps {
			t.Errorf("the host got %+v, want %d drives and %d steps", req, wantDrives, wantSteps)
		}
	}
	c.build(spec)
	if got := c.lastBuild().Drives; len(got) != 1 || got[0].Path != "/data" || !got[0].ReadOnly {
		t.Errorf("the host got %+v", got)
	}
	spec.Run = append(spec.Run, "two")
	rebuild(0, 1)
	spec.Drives[0].ReadOnly = false
	rebuild(1, 2)
	c.store.Publish(dataSet, imageOf("second"))
	spec.Run = append(spec.Run, "three")
	rebuild(1, 3)

	tools := client.Drive{Image: dataSet, Path: "/tools"}
	child := c.build(client.TemplateSpec{Name: "child", FromTemplate: "t", Drives: []client.Drive{tools}})
	if len(c.lastBuild().Drives) != 1 || !slices.Equal(child.Effective.Drives, append(spec.Drives, tools)) {
		t.Errorf("the child has %+v, and attached %+v", child.Effective.Drives, c.lastBuild().Drives)
	}
}

func TestBadDrivesAreRefused(t *testing.T) {
	c := startCluster(t)
	c.store.Publish(dataSet, imageOf("data"))
	at := func(paths ...string) (drives []client.Drive) {
		for _, path := range paths {
			drives = append(drives, client.Drive{Image: dataSet, Path: path})
		}
		return drives
	}
	c.build(client.TemplateSpec{Name: "parent", Drives: at("/data/set")})
	for want, drives := range map[string][]client.Drive{
		"must be absolute":     at("/a/../proc"),
		"cannot be /":          at("/"),
		"lie in /dev":          at("/dev/shm"),
		"two drives":           at("/a", "/a"),
		"inside the one":       at("/data"),
		"5 drives":             at("/a", "/b", "/c", "/d"),
		"the image of drive 1": {{Path: "/a"}},
	} {
		wantError(t, errOf(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: "t", FromTemplate: "parent", Drives: drives})), client.ErrInvalid, want)
	}
	missing := must(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: "t", Drives: []client.Drive{{Image: dataSet + "0", Path: "/a"}}}))
	if failure := c.await(missing).Failure; !strings.Contains(failure, "drive at /a") || !strings.Contains(failure, "not found") {
		t.Errorf("the build ended with %q", failure)
	}
}
