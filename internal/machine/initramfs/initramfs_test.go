package initramfs

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/ulikunitz/xz"
)

func moduleTree(t *testing.T) string {
	t.Helper()
	var compressed bytes.Buffer
	w, err := xz.WriterConfig{CheckSum: xz.CRC32}.NewWriter(&compressed)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := w.Write([]byte("top")); err != nil || w.Close() != nil {
		t.Fatal("cannot compress a module")
	}
	tree := t.TempDir()
	for name, content := range map[string]string{
		"modules.dep":     "top-one.ko.xz: middle.ko bottom.ko\nmiddle.ko: bottom.ko\nbottom.ko:\nother.ko: bottom.ko\ncut.ko.xz:\n",
		"modules.builtin": "kernel/fs/ext4/ext4.ko\n",
		"top-one.ko.xz":   compressed.String(),
		"cut.ko.xz":       compressed.String()[:20],
		"middle.ko":       "middle",
		"bottom.ko":       "bottom",
		"other.ko":        "other",
	} {
		if err := os.WriteFile(filepath.Join(tree, name), []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return tree
}

// list reads an archive as the kernel does.
func list(t *testing.T, archive []byte) (entries []string) {
	t.Helper()
	align := func(n int) int { return (n + 3) &^ 3 }
	for len(archive) > 0 {
		field := func(i int) int {
			n, err := strconv.ParseUint(string(archive[6+8*i:][:8]), 16, 31)
			if err != nil || !bytes.HasPrefix(archive, []byte("070701")) {
				t.Fatalf("bad header %q", archive[:110])
			}
			return int(n)
		}
		size, nameSize := field(6), field(11)
		data := archive[align(110+nameSize):]
		entries = append(entries, fmt.Sprintf("%s %o %d:%d %s", archive[110:][:nameSize-1], field(1), field(9), field(10), data[:size]))
		archive = data[align(size):]
	}
	return entries
}

func TestArchiveHoldsEachModuleOnceAfterItsDependencies(t *testing.T) {
	archive, err := Build([]byte("agent"), moduleTree(t), "top_one", "ext4", "other", "middle")
	if err != nil {
		t.Fatal(err)
	}
	want := []string{
		"dev 40755 0:0 ",
		"dev/console 20600 5:1 ",
		"init 100755 0:0 agent",
		"modules 40755 0:0 ",
		"modules/00-bottom.ko 100644 0:0 bottom",
		"modules/01-middle.ko 100644 0:0 middle",
		"modules/02-top_one.ko 100644 0:0 top",
		"modules/03-other.ko 100644 0:0 other",
		"TRAILER!!! 0 0:0 ",
	}
	if got := list(t, archive); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestMissingOrDamagedModuleIsNamed(t *testing.T) {
	for _, name := range []string{"absent", "cut"} {
		if _, err := Build(nil, moduleTree(t), name); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got error %v", name, err)
		}
	}
}
