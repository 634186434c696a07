package agent

import (
	"os"
	"path"
	"slices"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/agent/boot"
	"github.com/warren-vm/warren/hostd/internal/agent/filecopy"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

var (
	// ownFiles are Warren's, whatever the image.
	ownFiles = []string{agentapi.MountStore, boot.RunDir, "/etc/profile.d/00-warren-path.sh", "/etc/security/limits.d/00-warren.conf"}
	// bootFiles and bootDirs are what a boot adds to a disk that lacks them.
	bootFiles = []string{"/etc/hostname", "/etc/resolv.conf"}
	bootDirs  = []string{"/dev", "/etc", "/lib/modules", "/proc", "/run", "/run/lock", "/sys", "/tmp"}
)

// stageTree is a stage's disk as a copy sees it. Its directories do not list what Warren has put there, so that a copy of
// all of a stage FROM scratch has only the stage's files. A source can still name any file.
type stageTree struct {
	filecopy.Tree
	root string
	// bare says that the disk holds no distribution, which would have brought bootFiles and bootDirs itself.
	bare bool
}

func newStageTree(root string) (stageTree, error) {
	tree, err := filecopy.Dir(root)
	exists := func(name string) bool {
		_, err := os.Lstat(root + name)
		return err == nil
	}
	return stageTree{Tree: tree, root: root, bare: !exists("/bin/sh") && !exists("/etc/os-release")}, err
}

func (t stageTree) List(dir string) ([]string, error) {
	names, err := t.Tree.List(dir)
	return slices.DeleteFunc(names, func(name string) bool { return t.hides(path.Join(dir, name)) }), err
}

func (t stageTree) hides(name string) bool {
	switch {
	case slices.Contains(ownFiles, name):
		return true
	case !t.bare:
		return false
	case slices.Contains(bootDirs, name):
		e, err := os.Lstat(t.root + name)
		if err != nil || !e.IsDir() {
			return false
		}
		names, err := t.List(name)
		return err == nil && len(names) == 0
	case name == "/etc/hosts":
		return t.hasOnlyOwnHosts()
	}
	return slices.Contains(bootFiles, name)
}

// hasOnlyOwnHosts reports whether /etc/hosts names nothing but the guest itself.
func (t stageTree) hasOnlyOwnHosts() bool {
	hosts, err := os.ReadFile(t.root + "/etc/hosts")
	hostname, _ := os.ReadFile(t.root + "/etc/hostname") // without it, the guest's name is another's
	for line := range strings.Lines(string(hosts)) {
		if !strings.HasSuffix(line, "\tlocalhost\n") && !strings.HasSuffix(line, "\t"+strings.TrimSpace(string(hostname))+"\n") {
			return false
		}
	}
	return err == nil
}
