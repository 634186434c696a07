package controlplane_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// createByE2B returns a sandbox that E2B's route has made.
func (c *cluster) createByE2B(source string) client.Sandbox {
	c.t.Helper()
	var made struct{ SandboxID string }
	c.want(http.StatusCreated, http.MethodPost, "/v2/sandboxes", `{"templateID":"`+source+`"}`).into(&made)
	return c.get(made.SandboxID)
}

func TestAnImageKeepsItsWholeName(t *testing.T) {
	c := startCluster(t)
	for ref, layer := range map[string]string{
		"docker.io/library/python:3.12": "library", "docker.io/default/python:3.12": "ours", "r.test/app:default": "default", "r.test/app:latest": "latest",
	} {
		c.store.Publish(ref, imageOf(layer))
	}
	library, ours := c.createByE2B("python:3.12"), c.createByE2B("default/python:3.12")
	c.wantGuest(ours, "image ours", "")
	c.wantGuest(c.createByE2B("r.test/app:default"), "image default", "")
	if body := c.want(http.StatusOK, http.MethodGet, "/v2/sandboxes?template=default/python:3.12", "").body; !strings.Contains(body, ours.ID) || strings.Contains(body, library.ID) {
		t.Errorf("the image's sandboxes are %s", body)
	}
}

func TestATemplatesNameNeverReachesARegistry(t *testing.T) {
	c := startCluster(t)
	images := map[string]string{"node:v1": "docker.io/library/node:v1", "default/node:v1": "docker.io/default/node:v1"}
	for _, image := range images {
		c.store.Publish(image, imageOf("stranger"))
	}
	wantRefusals := func(when string, creates bool) {
		t.Helper()
		for name, image := range images {
			for route, field := range map[string]string{"/v2/sandboxes": "templateID", "/warren/v1/sandboxes": "template"} {
				res := c.send(http.MethodPost, route, `{"`+field+`":"`+name+`"}`)
				if creates && res.status != http.StatusCreated || !creates && (res.status != http.StatusNotFound || !strings.Contains(res.body, image)) {
					t.Errorf("%s, %s of %s gives %d %.200s", when, route, name, res.status, res.body)
				}
			}
			for _, spec := range []client.TemplateSpec{
				{Image: name}, {Dockerfile: "FROM " + name}, {Dockerfile: "FROM template:base\nCOPY --from=" + name + " /a /a"},
				{Drives: []client.Drive{{Image: name, Path: "/data"}}},
			} {
				spec.Name = "child"
				if b := c.await(must(c.StartBuild(c.ctx, client.BuildRequest{Spec: spec}))); !strings.Contains(b.Failure, image) {
					t.Errorf("%s, the build of %+v is %s %s", when, spec, b.Status, b.Failure)
				}
			}
		}
	}
	tagged := func() {
		c.build(client.TemplateSpec{Name: "node"})
		c.want(http.StatusCreated, http.MethodPost, "/templates/tags", `{"target":"node","tags":["v1"]}`)
	}
	tagged()
	wantRefusals("while it exists", true)
	c.want(http.StatusNoContent, http.MethodDelete, "/templates/tags", `{"name":"node","tags":["v1"]}`)
	wantRefusals("without the tag", false)
	check(t, c.DeleteTemplate(c.ctx, "node"))
	c.restart()
	c.awaitHealth()
	wantRefusals("once it is deleted", false)

	c.store.Publish("docker.io/library/old:v1", imageOf("stranger"))
	must(c.UpdateTemplate(c.ctx, c.build(client.TemplateSpec{Name: "old"}).ID, client.TemplateSpec{Name: "new"}))
	wantError(t, createIn(c.Client, "old:v1"), client.ErrNotFound, "docker.io/library/old:v1")
	c.wantCalls(string(hostrpc.ResolveImage), 0)

	c.wantGuest(c.create(images["node:v1"]), "image stranger", "")
	check(t, createIn(c.addTeam("other"), "node:v1"))
	tagged()
	check(t, createIn(c.Client, "node:v1"))
}

func TestATemplateMayHaveTheNameOfItsImage(t *testing.T) {
	c := startCluster(t)
	c.store.Publish("docker.io/library/alpine:latest", imageOf("alpine"))
	c.store.Publish("docker.io/library/alpine:3", imageOf("three"))
	c.build(client.TemplateSpec{Name: "alpine", Image: "alpine"})
	c.build(client.TemplateSpec{Name: "a", Dockerfile: "FROM alpine"})
	c.build(client.TemplateSpec{Name: "b", Dockerfile: "FROM alpine:3"})
	check(t, c.DeleteTemplate(c.ctx, "alpine"))
	c.build(client.TemplateSpec{Name: "c", Image: "alpine"})
}
