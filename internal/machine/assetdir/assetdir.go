// Package assetdir names the files that `warren setup` keeps, for hostd and for the lab.
//
//	debian-v1/vmlinux               the guest kernel
//	debian-v1/modules/RELEASE/      its modules, indexed by depmod
//	debian-v1/base.ext4             the disk of the template "base"
//	initramfs/DIGEST.cpio           one for each build of the guest agent
//	firecracker/VERSION/            firecracker and jailer
//	firecracker-choice              the version and SHA-256 of the release to use, if not the pinned one
package assetdir

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
)

// Default is the directory unless WARREN_ASSETS_DIR or a flag names another.
const Default = "/var/cache/warren"

// Debian is a directory of what is made from Debian's packages. It appears whole or not at all.
type Debian string

// DebianIn returns this version's Debian directory. The number changes with the recipe, so that
// setup makes a new one after an upgrade.
func DebianIn(dir string) Debian { return Debian(filepath.Join(dir, "debian-v1")) }

// Kernel is the path of the ELF kernel.
func (d Debian) Kernel() string { return filepath.Join(string(d), "vmlinux") }

// BaseImage is the path of the sparse ext4 image.
func (d Debian) BaseImage() string { return filepath.Join(string(d), "base.ext4") }

// Modules is the path of what a running system has at /lib/modules.
func (d Debian) Modules() string { return filepath.Join(string(d), "modules") }

// Layer is the path of the tar that scripts/example-layers.sh makes of a list of packages, for tests.
func (d Debian) Layer(list []byte) string {
	return filepath.Join(string(d), "layers", fmt.Sprintf("%x.tar", sha256.Sum256(list)))
}

// ModuleTree returns the kernel's directory in Modules, which is named for its release.
func (d Debian) ModuleTree() (string, error) {
	entries, err := os.ReadDir(d.Modules())
	if err != nil {
		return "", err
	}
	if len(entries) != 1 {
		return "", fmt.Errorf("%s holds the modules of %d kernels, want 1", d.Modules(), len(entries))
	}
	return filepath.Join(d.Modules(), entries[0].Name()), nil
}

// Check returns an error if a part is missing or empty.
func (d Debian) Check() error {
	tree, err := d.ModuleTree()
	if err != nil {
		return err
	}
	for _, path := range []string{d.Kernel(), d.BaseImage(), filepath.Join(tree, "modules.dep")} {
		info, err := os.Stat(path)
		if err != nil {
			return err
		}
		if info.Size() == 0 {
			return fmt.Errorf("%s is empty", path)
		}
	}
	return nil
}

// Initramfs is the directory of the initramfs archives.
func Initramfs(dir string) string { return filepath.Join(dir, "initramfs") }

// FirecrackerVersion is the release that setup downloads, unless it is given another.
const FirecrackerVersion = "v1.16.1"

// Firecracker is the directory of that release.
func Firecracker(dir string) string { return FirecrackerRelease(dir, FirecrackerVersion) }

// FirecrackerRelease is the directory of any release.
func FirecrackerRelease(dir, version string) string {
	return filepath.Join(dir, "firecracker", version)
}

// FirecrackerChoice is the file that ChosenFirecracker reads.
func FirecrackerChoice(dir string) string { return filepath.Join(dir, "firecracker-choice") }
