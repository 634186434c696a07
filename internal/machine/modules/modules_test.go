package modules

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestRequestsAreResolvedByNameAndByAlias(t *testing.T) {
	tree := t.TempDir()
	for name, text := range map[string]string{
		"modules.dep":     "net/bridge.ko.xz: net/stp.ko.xz net/llc.ko.xz\nblock/loop.ko.xz:\nmd/dm-mod.ko.xz:\n",
		"modules.builtin": "fs/fuse.ko\n",
		"modules.alias":   "# a comment\nalias rtnl-link-bridge bridge\nalias block-major-7-* loop\nalias block-major-* loop\n",
		"modules.softdep": "softdep dm_mod pre: a b post: c\nsoftdep dm_mod d\nsoftdep loop pre: e\n",
	} {
		ensure.NoError(t, os.WriteFile(filepath.Join(tree, name), []byte(text), 0o644))
	}
	index := ensure.Value(Read(tree))
	for request, want := range map[string]string{
		"rtnl-link-bridge": "[net/llc.ko.xz net/stp.ko.xz net/bridge.ko.xz]",
		"block-major-7-3":  "[block/loop.ko.xz]",
		"dm-mod":           "[md/dm-mod.ko.xz]",
		"fuse":             "[]",
		"../bridge":        "[]",
	} {
		if got := fmt.Sprint(ensure.Value(index.LoadOrder(ensure.Value(index.Resolve(request))...))); got != want {
			t.Errorf("%s loads %s, want %s", request, got, want)
		}
	}
	if before, after, err := index.Companions("dm_mod"); err != nil || fmt.Sprint(before, after) != "[a b d] [c]" {
		t.Errorf("the companions are %v and %v (error %v)", before, after, err)
	}
}
