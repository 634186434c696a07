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

var (
	codeBlock    = regexp.MustCompile("(?s)```.*?```")
	markdownLink = regexp.MustCompile(`\]\(([^)\s:]+)\)`)
	heading      = regexp.MustCompile(`(?m)^#+ (.+)$|<a id="(.+?)">`)
	notInAnchor  = regexp.MustCompile(`[^a-z0-9_ -]`)
)

func hasAnchor(page, anchor string) bool {
	for _, m := range heading.FindAllStringSubmatch(page, -1) {
		if strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(m[1]+m[2]), ""), " ", "-") == anchor {
			return true
		}
	}
	return false
}

func TestEveryLinkInTheManualLeadsSomewhere(t *testing.T) {
	repo := os.DirFS("..")
	read := func(name string) string {
		return codeBlock.ReplaceAllString(string(ensure.Value(fs.ReadFile(repo, name))), "")
	}
	for _, pattern := range []string{"*.md", "docs/*.md", "docs/*/*.md", "examples/*/*.md"} {
		for _, name := range ensure.Value(fs.Glob(repo, pattern)) {
			for _, m := range markdownLink.FindAllStringSubmatch(read(name), -1) {
				file, anchor, _ := strings.Cut(m[1], "#")
				target := name
				if file != "" {
					target = path.Join(path.Dir(name), file)
				}
				if _, err := fs.Stat(repo, target); err != nil || anchor != "" && !hasAnchor(read(target), anchor) {
					t.Errorf("%s links to %s, which does not exist", name, m[1])
				}
			}
		}
	}
}
