// Package initramfs makes the archive that a guest kernel unpacks and runs first.
package initramfs

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/warren-vm/warren/internal/machine/modules"
)

// ModulesDir holds the uncompressed modules. Loading them in name order satisfies their dependencies.
const ModulesDir = "/modules"

// Build returns an uncompressed cpio archive that holds program as /init, /dev/console, and the
// named modules of tree (a /lib/modules/RELEASE) with all that they need. Equal input gives equal
// bytes.
func Build(program []byte, tree string, names ...string) ([]byte, error) {
	index, err := modules.Read(tree)
	if err != nil {
		return nil, err
	}
	paths, err := index.LoadOrder(names...)
	if err != nil {
		return nil, err
	}
	dir := strings.TrimPrefix(ModulesDir, "/")
	var a archive
	a.add(entry{name: "dev", mode: modeDir | 0o755})
	a.add(entry{name: "dev/console", mode: modeCharDevice | 0o600, major: 5, minor: 1})
	a.add(entry{name: "init", mode: modeFile | 0o755, data: program})
	a.add(entry{name: dir, mode: modeDir | 0o755})
	for i, path := range paths {
		data, err := readModule(tree, path)
		if err != nil {
			return nil, err
		}
		a.add(entry{name: fmt.Sprintf("%s/%02d-%s.ko", dir, i, modules.Name(path)), mode: modeFile | 0o644, data: data})
	}
	a.add(entry{name: "TRAILER!!!"})
	return a.buf.Bytes(), nil
}

const (
	modeCharDevice = 0o020000
	modeDir        = 0o040000
	modeFile       = 0o100000
)

type entry struct {
	name               string
	mode, major, minor int
	data               []byte
}

// archive is in cpio's "newc" format, with every file owned by root and dated 1970.
type archive struct {
	buf   bytes.Buffer
	inode int
}

func (a *archive) add(e entry) {
	a.inode++
	a.buf.WriteString("070701")
	// Inode, mode, owner, group, links, time, size, the device it is on, the device it is, the
	// name's size and an unused checksum.
	for _, field := range []int{a.inode, e.mode, 0, 0, 1, 0, len(e.data), 0, 0, e.major, e.minor, len(e.name) + 1, 0} {
		fmt.Fprintf(&a.buf, "%08X", field)
	}
	a.writePadded([]byte(e.name + "\x00"))
	a.writePadded(e.data)
}

func (a *archive) writePadded(data []byte) {
	a.buf.Write(data)
	for a.buf.Len()%4 != 0 {
		a.buf.WriteByte(0)
	}
}
