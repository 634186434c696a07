package treecopy

import (
	"crypto/rand"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
)

// maxCommandBytes keeps a command's arguments well below the kernel's limit.
const maxCommandBytes = 32 << 10

// Staging keeps tar from writing over files, which a failure would leave cut short. Pack puts each file
// into a hidden directory beside its place, and so on the same file system. A script then renames them.
type Staging struct {
	hidden string
	dirs   []*stagedDir // parents first
}

type stagedDir struct {
	name  string
	mode  fs.FileMode
	files []string // as the archive names them
}

// NewStaging returns the staging of one copy.
func NewStaging() *Staging { return &Staging{hidden: ".warren-" + rand.Text()} }

// Commit returns a script for sh that puts the files in place, once the whole archive is unpacked in target.
func (s *Staging) Commit(target string) string {
	script := newScript(target)
	for _, d := range s.dirs {
		script.add("mv -f", d.files, quote(d.name+"/"))
	}
	script.add("rm -rf", s.hiddenDirs(), "")
	for _, d := range slices.Backward(s.dirs) {
		// The archive left it open to its owner, for the renames.
		if d.mode&0o700 != 0o700 {
			script.add("chmod u="+strings.ReplaceAll(d.mode.Perm().String()[1:4], "-", ""), []string{d.name}, "")
		}
	}
	return script.String()
}

// Discard returns a script for sh that removes what a failed copy has not put in place.
func (s *Staging) Discard(target string) string {
	script := newScript(target)
	script.add("rm -rf", s.hiddenDirs(), "")
	return script.String()
}

func (s *Staging) hiddenDirs() (names []string) {
	for _, d := range s.dirs {
		if len(d.files) > 0 {
			names = append(names, path.Join(d.name, s.hidden))
		}
	}
	return names
}

// script has each command in braces, so that sh runs none that has come only in part.
type script struct{ strings.Builder }

func newScript(dir string) *script {
	s := &script{}
	fmt.Fprintf(s, "{ cd '%s' || exit; }\n", escape(dir))
	return s
}

// add runs a command on the names, in as many parts as it takes.
func (s *script) add(command string, names []string, last string) {
	for len(names) > 0 {
		s.WriteString("{ " + command)
		for start := s.Len(); len(names) > 0 && s.Len()-start < maxCommandBytes; names = names[1:] {
			s.WriteString(" " + quote(names[0]))
		}
		s.WriteString(" " + last + " || exit; }\n")
	}
}

// quote makes a relative name a word that no program takes for an option.
func quote(name string) string { return "'./" + escape(name) + "'" }

func escape(text string) string { return strings.ReplaceAll(text, "'", `'\''`) }
