package controlplane_test

import (
	"fmt"
	"strings"
	"testing"
)

func TestAFailedInstallOfToolsIsTriedAgain(t *testing.T) {
	c := startCluster(t)
	const ref = "r.test/app:latest"
	c.store.Publish(ref, imageOf("v1"))
	for i, try := range []struct {
		fail       bool
		wantCached int // of the account, the tools and the recipe's one step
	}{{true, 0}, {false, 1}, {false, 3}} {
		c.host.FailOptionalSteps.Store(try.fail)
		b := c.e2bReserve(`{"name":"web"}`)
		c.want(202, "POST", b.path(), `{"fromImage":"`+ref+`","steps":[{"type":"RUN","args":["one"]}]}`)
		var s e2bStatus
		eventually(t, "the build ends", func() bool { s = c.e2bStatus(b, 0); return s.Status != "building" })
		if s.Status != "ready" || strings.Count(fmt.Sprint(s.LogEntries), "is cached") != try.wantCached {
			t.Fatalf("build %d is %+v, want %d cached steps", i+1, s, try.wantCached)
		}
		c.wantGuest(c.create("web"), "image v1 one", "")
	}
}
