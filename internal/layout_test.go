// Package internal holds the test of the repository's layout.
package internal

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

// A path in the table is `dir` or `dir/{a,b}`.
var listedPath = regexp.MustCompile("`([^`{]+)(?:\\{([^}]+)\\})?`")

func documentedPackages(repo fs.FS) map[string]bool {
	_, layout, _ := strings.Cut(string(ensure.Value(fs.ReadFile(repo, "docs/architecture.md"))), "\n## Layout\n")
	layout, _, _ = strings.Cut(layout, "\n## ")
	dirs := map[string]bool{}
	for line := range strings.Lines(layout) {
		if cells := strings.Split(line, "|"); len(cells) > 2 {
			for _, m := range listedPath.FindAllStringSubmatch(cells[1], -1) {
				for name := range strings.SplitSeq(m[2], ",") {
					dirs[m[1]+name] = true
				}
			}
		}
	}
	return dirs
}

func TestTheArchitectureNamesEveryPackage(t *testing.T) {
	repo := os.DirFS("..")
	documented, found := documentedPackages(repo), map[string]bool{}
	ensure.NoError(t, fs.WalkDir(repo, ".", func(name string, entry fs.DirEntry, err error) error {
		switch base := path.Base(name); {
		case err != nil || name == ".":
			return err
		case entry.IsDir() && (base == "testdata" || base == "node_modules" || name == "dist" || base[0] == '.'):
			return fs.SkipDir
		case path.Ext(name) == ".go" && path.Dir(name) != "internal":
			found[path.Dir(name)] = true
		}
		return nil
	}))
	for dir := range found {
		if !documented[dir] {
			t.Errorf("the layout in docs/architecture.md lacks the package %s", dir)
		}
	}
	for dir := range documented {
		if _, err := fs.Stat(repo, dir); err != nil {
			t.Errorf("the layout in docs/architecture.md has %s, which does not exist", dir)
		}
	}
}
