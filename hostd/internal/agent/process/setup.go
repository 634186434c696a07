package process

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/contract/envd"
)

// setUp changes the guest as the start of an entrypoint asks. Each start repeats it.
func setUp(setup envd.MachineSetup, etcDir string) error {
	hosts := setup.Hosts
	if name := setup.Hostname; name != "" {
		if err := errors.Join(unix.Sethostname([]byte(name)), os.WriteFile(filepath.Join(etcDir, "hostname"), []byte(name+"\n"), 0o644)); err != nil {
			return fmt.Errorf("set the host name: %w", err)
		}
		hosts = append(hosts, "127.0.1.1\t"+name)
	}
	if err := addLines(filepath.Join(etcDir, "hosts"), hosts); err != nil {
		return fmt.Errorf("add host names: %w", err)
	}
	if setup.Resolver != "" {
		if err := os.WriteFile(filepath.Join(etcDir, "resolv.conf"), []byte(setup.Resolver), 0o644); err != nil {
			return fmt.Errorf("set the DNS servers: %w", err)
		}
	}
	for name, value := range setup.Sysctls {
		if err := os.WriteFile("/proc/sys/"+strings.ReplaceAll(name, ".", "/"), []byte(value), 0o644); err != nil {
			return fmt.Errorf("set the sysctl %s: %w", name, err)
		}
	}
	for _, path := range slices.Sorted(maps.Keys(setup.Tmpfs)) { // a parent comes before what it holds
		if err := mountTmpfs(path, setup.Tmpfs[path]); err != nil {
			return fmt.Errorf("mount a tmpfs at %s with the options %q: %w", path, setup.Tmpfs[path], err)
		}
	}
	return nil
}

// addLines appends those of the lines that a file lacks.
func addLines(path string, lines []string) error {
	if len(lines) == 0 {
		return nil
	}
	old, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	all := strings.Split(strings.TrimSuffix(string(old), "\n"), "\n")
	for _, line := range lines {
		if !slices.Contains(all, line) {
			all = append(all, line)
		}
	}
	return os.WriteFile(path, []byte(strings.Join(all, "\n")+"\n"), 0o644)
}

// mountFlags has the options of mount(8) that are not the file system's own, with the flag that each sets or clears.
var mountFlags = map[string]struct{ set, clear uintptr }{
	"":   {},
	"ro": {set: unix.MS_RDONLY}, "rw": {clear: unix.MS_RDONLY},
	"noexec": {set: unix.MS_NOEXEC}, "exec": {clear: unix.MS_NOEXEC},
	"nosuid": {set: unix.MS_NOSUID}, "suid": {clear: unix.MS_NOSUID},
	"nodev": {set: unix.MS_NODEV}, "dev": {clear: unix.MS_NODEV},
	"noatime": {set: unix.MS_NOATIME}, "relatime": {set: unix.MS_RELATIME},
}

func mountTmpfs(path, options string) error {
	var flags uintptr
	var own []string
	for option := range strings.SplitSeq(options, ",") {
		if flag, ok := mountFlags[option]; ok {
			flags = flags&^flag.clear | flag.set
		} else {
			own = append(own, option)
		}
	}
	if err := os.MkdirAll(path, 0o755); err != nil {
		return err
	}
	var mounted unix.Statfs_t
	if unix.Statfs(path, &mounted) == nil && mounted.Type == unix.TMPFS_MAGIC {
		_ = unix.Unmount(path, unix.MNT_DETACH) // frees an earlier run's, and fails for a directory inside another
	}
	return unix.Mount("tmpfs", path, "tmpfs", flags, strings.Join(own, ","))
}
