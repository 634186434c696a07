// Package boot does the work of init: it turns a kernel and an initramfs into a usable system.
// It needs nothing from the image.
package boot

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

const (
	// RunDir has a file system of its own, so that a full /run cannot keep the agent from writing there.
	RunDir = "/run/warren"
	// WorkloadCgroup holds every command, and limits their memory and PIDs together.
	WorkloadCgroup = cgroupRoot + "/commands"

	cgroupRoot    = "/sys/fs/cgroup"
	deviceTimeout = 20 * time.Second
)

// IsInit reports whether this process is the one that the kernel started from an initramfs.
func IsInit() bool {
	var fs unix.Statfs_t
	return os.Getpid() == 1 && os.Args[0] == "/init" &&
		unix.Statfs("/", &fs) == nil && (fs.Type == unix.TMPFS_MAGIC || fs.Type == unix.RAMFS_MAGIC)
}

// Run prepares the guest. It must be called only if IsInit.
func Run(log *slog.Logger) (*Machine, error) {
	unix.Umask(0o022)
	if err := mountAll(kernelMounts); err != nil {
		return nil, err
	}
	loadModules(log)
	cmdline, err := os.ReadFile("/proc/cmdline")
	if err != nil {
		return nil, err
	}
	device := parameter(string(cmdline), agentapi.RootParameter)
	if device == "" {
		return nil, fmt.Errorf("the kernel's command line has no %s", agentapi.RootParameter)
	}
	if err := mountRoot(device); err != nil {
		return nil, err
	}
	kernelDir, err := keepKernelDir()
	if err != nil {
		return nil, fmt.Errorf("keep the kernel's modules: %w", err)
	}
	defer unix.Close(kernelDir)
	if err := switchRoot(); err != nil {
		return nil, fmt.Errorf("switch to the root drive: %w", err)
	}
	if err := mountSystem(log, kernelDir); err != nil {
		return nil, err
	}
	if err := configureNetwork(); err != nil {
		return nil, fmt.Errorf("configure the network: %w", err)
	}
	if err := unix.Sethostname([]byte(hostname)); err != nil {
		return nil, fmt.Errorf("set the host name: %w", err)
	}
	// A guest whose disk is full must still boot, so that its owner can make room.
	if err := RestoreFiles(); err != nil {
		log.Warn("cannot write the files that a boot adds", "error", err)
	}
	if err := setLimits(log); err != nil {
		return nil, fmt.Errorf("set limits: %w", err)
	}
	return openMachine()
}

// parameter returns the last value of name on the kernel's command line.
func parameter(cmdline, name string) (value string) {
	for field := range strings.FieldsSeq(cmdline) {
		if v, ok := strings.CutPrefix(field, name+"="); ok {
			value = v
		}
	}
	return value
}

// loadModules loads the modules that every boot needs. A failure is only logged, since the kernel may not need the module. If
// a device stays missing, the step that waits for it fails.
func loadModules(log *slog.Logger) {
	paths, _ := filepath.Glob(agentapi.ModulesDir + "/*.ko") // sorted; the pattern is valid
	for _, path := range paths {
		if err := insertModule(path); err != nil && !errors.Is(err, unix.ENODEV) {
			log.Warn("cannot load a kernel module", "path", path, "error", err)
		}
	}
}

// awaitDevice waits for a driver that probes in the background. Usually the path is already there.
func awaitDevice(path string) error {
	for start := time.Now(); ; time.Sleep(5 * time.Millisecond) {
		if _, err := os.Stat(path); err == nil {
			return nil
		}
		if time.Since(start) > deviceTimeout {
			return fmt.Errorf("%s did not appear within %s: the kernel may lack its virtio driver", path, deviceTimeout)
		}
	}
}
