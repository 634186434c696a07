package agent_test

import (
	"net/http"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

func TestALargeUploadThatFailsLeavesTheOldFile(t *testing.T) {
	testnet.Require(t)
	g := newGuest(t)
	ensure.NoError(t, unix.Mount("tmpfs", g.home, "tmpfs", 0, "size=4m"))
	defer func() { ensure.NoError(t, unix.Unmount(g.home, unix.MNT_DETACH)) }()
	write(t, g.path("f"), "old")
	ensure.NoError(t, os.Link(g.path("f"), g.path("link")))
	holds := func(want string) {
		t.Helper()
		if got := read(t, g.path("link")); got != want {
			t.Errorf("the file has %d bytes, want %d", len(got), len(want))
		}
	}
	large := strings.Repeat("new", 1<<20) + "end"
	zipped := gzipped(t, large)
	status, _ := g.post("path=f", zipped[:len(zipped)-20], "Content-Encoding", "gzip")
	equal(t, status, http.StatusBadRequest)
	holds("old")
	status, _ = g.post("path=f", large+large)
	equal(t, status, http.StatusInsufficientStorage)
	holds("old")

	// The disk has no room for two copies of this.
	status, _ = g.post("path=f", large)
	equal(t, status, http.StatusOK)
	holds(large)
	equal(t, len(ensure.Value(os.ReadDir(g.home))), 2)
}
