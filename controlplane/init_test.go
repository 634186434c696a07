package controlplane_test

import (
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
)

func TestChildrenInheritTheInitUnlessTheyChoose(t *testing.T) {
	c := startCluster(t)
	wantInit := func(template client.Template, given, effective string) {
		t.Helper()
		if build := must(c.WaitBuild(c.ctx, template.ID, template.Build.ID)); build.Status != client.BuildReady {
			t.Fatalf("the build is %+v", build)
		}
		if got := must(c.Template(c.ctx, template.ID)); got.Spec.Init != given || got.Effective.Init != effective {
			t.Errorf("got %+v, want the init %q, in effect %q", got, given, effective)
		}
	}
	wantInit(must(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: "parent", Init: "systemd"})), "systemd", "systemd")
	child := client.TemplateSpec{Name: "child", FromTemplate: "parent"}
	wantInit(must(c.CreateTemplate(c.ctx, child)), "", "systemd")
	child.Init = "none"
	wantInit(must(c.UpdateTemplate(c.ctx, "child", child)), "none", "none")
	child.Init = "openrc"
	wantError(t, errOf(c.UpdateTemplate(c.ctx, "child", child)), client.ErrInvalid, "must be systemd, auto or none")
}
