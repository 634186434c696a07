package boot

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// MountDrive implements agentapi.MountDrive.
func (*Machine) MountDrive(m agentapi.Mount) error {
	device := fmt.Sprintf("/dev/vd%c", 'a'+m.Drive)
	if err := awaitDevice(device); err != nil {
		return err
	}
	target, err := MakeMountPoint(m.Path)
	if err != nil {
		return err
	}
	flags := uintptr(rootFlags)
	if m.ReadOnly {
		flags |= unix.MS_RDONLY
	}
	return unix.Mount(device, target, "ext4", flags, "noinit_itable")
}

// MakeMountPoint makes the directory for a drive or a volume, and returns where it really is.
func MakeMountPoint(path string) (string, error) {
	if err := os.MkdirAll(path, 0o755); err != nil {
		return "", err
	}
	// Check the path again after resolving it: a symbolic link in the image may lead to a forbidden place.
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return "", err
	}
	var root, dir unix.Stat_t
	if unix.Stat("/", &root) != nil || unix.Stat(target, &dir) != nil || root.Dev != dir.Dev || target == "/" {
		return "", fmt.Errorf("it leads to %s, which is the root or is not on the root drive", target)
	}
	table, err := os.ReadFile("/proc/self/mounts")
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(table)) {
		if f := strings.Fields(line); len(f) > 1 && f[0] != modulesSource && strings.HasPrefix(f[1], mountTableEscapes.Replace(target)+"/") {
			return "", fmt.Errorf("it leads to %s, where it would hide another drive or volume", target)
		}
	}
	return target, nil
}

var mountTableEscapes = strings.NewReplacer(" ", `\040`, "\t", `\011`, "\n", `\012`, `\`, `\134`)
