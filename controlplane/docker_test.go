package controlplane_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
)

func TestAUsersPullIsRecordedAndStartsWithoutTheRegistry(t *testing.T) {
	c := startCluster(t)
	api := c.as(c.newKey("default", client.RoleUser)).Client
	published := privateImage("os", "app")
	published.OCIConfig = json.RawMessage(`{"Cmd":["serve"],"Labels":null}`)
	c.store.Publish("r.test/app:1", published)

	var lines []string
	pull := func(req client.PullRequest) (client.DockerImage, error) {
		return api.Pull(c.ctx, func(line string) { lines = append(lines, line) }, req)
	}
	if _, err := pull(client.PullRequest{Image: "r.test/app:2"}); !errors.Is(err, client.ErrNotFound) {
		t.Errorf("a missing tag: got %v", err)
	}
	if _, err := pull(client.PullRequest{Image: "r.test/app:1"}); !errors.Is(err, client.ErrInvalid) || len(lines) > 0 {
		t.Errorf("without a login: got %v after %q", err, lines)
	}
	img := must(pull(client.PullRequest{Image: "r.test/app:1", RegistryCredentials: &account}))
	if !slices.Contains(lines, "layer 2 of 2: converted") {
		t.Errorf("the progress was %q", lines)
	}
	if img.ID != published.Digest || img.Source != "r.test/app@"+img.ID || string(img.Config) != string(published.OCIConfig) || fmt.Sprint(img.Tags) != "[r.test/app:1]" {
		t.Errorf("got %+v", img)
	}
	c.wantGuest(c.create(img.Source), "image os app", "")

	forged := imageOf("other")
	forged.Forged = true
	c.store.Publish("r.test/app:1", forged)
	if _, err := pull(client.PullRequest{Image: "r.test/app:1"}); err == nil || !strings.Contains(err.Error(), "wrong digest") {
		t.Errorf("a layer that fails: got %v", err)
	}
	c.restart()
	c.awaitHealth()
	if got := must(c.DockerImage(c.ctx, "r.test/app:1")); got.ID != img.ID {
		t.Errorf("after a failed pull and a restart, the tag names %s", got.ID)
	}
}

func TestATagNamesOneDockerImageOfItsTeam(t *testing.T) {
	c := startCluster(t)
	id := func(start string) string { return "sha256:" + start + strings.Repeat("0", 64-len(start)) }
	put := func(start string, tags ...string) error {
		return errOf(c.PutDockerImage(c.ctx, client.DockerImage{ID: id(start), Source: "base", Tags: tags}))
	}
	wantTags := func(ref, want string) {
		t.Helper()
		img, err := c.DockerImage(c.ctx, ref)
		if got := strings.ReplaceAll(fmt.Sprint(img.Tags), "docker.io/library/", ""); err != nil || got != want {
			t.Errorf("%s: got %s, %v; want %s", ref, got, err, want)
		}
	}
	check(t, put("aa1", "app", "app:1"))
	check(t, put("aa1", "app:2"))
	wantTags("docker.io/library/app:latest", "[app:1 app:2 app:latest]")
	check(t, put("aa2", "app", "aa1"))
	wantTags("aa1", "[aa1:latest app:latest]") // a tag beats the beginning of an ID
	wantTags("sha256:aa1", "[app:1 app:2]")
	wantTags("app@"+id("aa1"), "[app:1 app:2]")
	check(t, c.DeleteDockerImage(c.ctx, "app:1"))
	wantTags(id("aa1"), "[app:2]")
	check(t, c.DeleteDockerImage(c.ctx, id("aa1")))

	check(t, put("aa3"))
	for ref, want := range map[string]error{"app:2": client.ErrNotFound, "sha256:": client.ErrInvalid, "aa": client.ErrInvalid} {
		if _, err := c.DockerImage(c.ctx, ref); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", ref, err, want)
		}
	}
	for _, err := range []error{put("xyz"), put("bb", "App"), put("bb", "app@"+id("aa"))} {
		if !errors.Is(err, client.ErrInvalid) {
			t.Errorf("got %v, want a refusal", err)
		}
	}

	other := c.addTeam("other")
	for i := range 101 {
		must(other.PutDockerImage(c.ctx, client.DockerImage{ID: id(fmt.Sprintf("%03d", i)), Source: "base", Tags: []string{"app"}}))
	}
	wantTags("app", "[aa1:latest app:latest]")
	if mine, theirs := len(must(c.DockerImages(c.ctx))), len(must(other.DockerImages(c.ctx))); mine != 2 || theirs != 101 {
		t.Errorf("the teams list %d and %d images", mine, theirs)
	}
	check(t, c.DeleteTeam(c.ctx, "other"))
	if left := must(c.addTeam("other").DockerImages(c.ctx)); len(left) > 0 {
		t.Errorf("a new team has %d images of an earlier one", len(left))
	}
}
