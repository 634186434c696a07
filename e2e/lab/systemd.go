//go:build linux

package main

import (
	_ "embed"
	"fmt"
	"os/exec"
	"syscall"
	"time"

	"github.com/warren-vm/warren/internal/machine/assetdir"
)

// systemdPackages are systemd, and what Warren's .deb needs beyond the base image.
//
//go:embed systemd-packages.txt
var systemdPackages []byte

const (
	systemdProgram = "/lib/systemd/systemd"
	// Without udev, a login prompt would wait 90 s for its device.
	systemdKernelArgs = " systemd.mask=getty.target"
)

// awaitSystemd comes before the plan's other commands, since the boot empties /tmp.
var awaitSystemd = command{
	Name: "boot", Dir: "/", Limit: 10 * time.Minute,
	Args: []string{"/bin/sh", "-c", `until [ -S /run/systemd/private ]; do sleep 1; done
		systemctl is-system-running --wait --quiet || { systemctl --failed; exit 1; }`},
}

func installSystemd() error {
	layer := assetdir.DebianIn(assetdir.Default).Layer(systemdPackages)
	if output, err := exec.Command("/usr/bin/tar", "--extract", "--numeric-owner", "--file", layer, "--directory", "/").CombinedOutput(); err != nil {
		return fmt.Errorf("unpack %s: %w\n%s", layer, err, output)
	}
	return nil
}

// becomeSystemd makes systemd PID 1. The runner stays its child.
func becomeSystemd() error {
	return fmt.Errorf("run %s: %w", systemdProgram, syscall.Exec(systemdProgram, []string{systemdProgram}, nil))
}
