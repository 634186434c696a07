package controlplane_test

import (
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func TestAnOverlaybdImageIsLinkedForEachTeamAndRepository(t *testing.T) {
	c := startCluster(t)
	other := c.addTeam("other")
	img := imageOf("blocks")
	img.Overlaybd, img.Layers = img.Layers, nil
	for _, ref := range []string{"registry.example/a:1", "registry.example/a:2", "registry.example/b:1"} {
		c.store.Publish(ref, img)
		check(t, createIn(c.Client, ref))
	}
	c.wantCalls(string(hostrpc.LinkImage), 2)
	sb := must(other.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "registry.example/a:1"}))
	c.wantGuest(sb, "link of other to registry.example/a@"+img.Digest, "")
	c.wantCalls(string(hostrpc.ConfigureImage), 0)
}
