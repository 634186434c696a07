package initramfs

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/warren-vm/warren/internal/machine/modules"
)

// OnDemandDir holds RELEASE/, a tree of modules as a running system has it in /lib/modules.
const OnDemandDir = "/kernel/modules"

// textIndexes are the indexes that have a line for each module, with the field that names the module. The lines of
// modules that are left out are removed.
var textIndexes = []struct {
	name  string
	field int
}{{"modules.dep", 0}, {"modules.alias", 2}, {"modules.softdep", 1}, {"modules.devname", 0}}

// wholeIndexes are copied as they are. kmod reads those that end in .bin.
var wholeIndexes = []string{
	"modules.builtin", "modules.builtin.modinfo", "modules.builtin.bin", "modules.builtin.alias.bin",
	"modules.dep.bin", "modules.alias.bin", "modules.symbols.bin",
}

// OnDemand returns an archive to append to one from Build. It has, under OnDemandDir, the modules of tree whose
// paths are wanted, all that they need, and the indexes. The modules stay compressed.
func OnDemand(tree string, wanted func(path string) bool) ([]byte, error) {
	index, err := modules.Read(tree)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, file := range index.Paths() {
		if wanted(file) {
			names = append(names, file)
		}
	}
	files, err := index.LoadOrder(names...)
	if err != nil {
		return nil, err
	}
	a := treeArchive{root: path.Join(OnDemandDir[1:], filepath.Base(tree)), dirs: map[string]bool{".": true}}
	kept := map[string]bool{}
	for _, file := range files {
		data, err := os.ReadFile(filepath.Join(tree, file))
		if err != nil {
			return nil, err
		}
		a.addFile(file, data)
		kept[modules.Name(file)] = true
	}
	for _, name := range wholeIndexes {
		if data, err := os.ReadFile(filepath.Join(tree, name)); err == nil {
			a.addFile(name, data)
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	for _, text := range textIndexes {
		data, err := os.ReadFile(filepath.Join(tree, text.name))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		var lines []byte
		for line := range strings.Lines(string(data)) {
			if f := strings.Fields(line); len(f) > text.field && kept[modules.Name(f[text.field])] {
				lines = append(lines, line...)
			}
		}
		a.addFile(text.name, lines)
	}
	a.add(entry{name: "TRAILER!!!"})
	return a.buf.Bytes(), nil
}

// treeArchive adds each directory before the first file in it, as the kernel requires.
type treeArchive struct {
	archive
	root string
	dirs map[string]bool
}

func (a *treeArchive) addFile(name string, data []byte) {
	name = path.Join(a.root, name)
	a.addDir(path.Dir(name))
	a.add(entry{name: name, mode: modeFile | 0o644, data: data})
}

func (a *treeArchive) addDir(name string) {
	if !a.dirs[name] {
		a.dirs[name] = true
		a.addDir(path.Dir(name))
		a.add(entry{name: name, mode: modeDir | 0o755})
	}
}
