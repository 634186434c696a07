package systemd

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/warren-vm/warren/hostd/internal/agent/boot"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

const (
	unitsDir  = "/run/systemd/system/"
	agentUnit = "warren-guest.service"
	dropIn    = ".d/00-warren.conf"
)

// maskedUnits do not run, unless the image has a unit of that name in /etc/systemd/system.
var maskedUnits = []string{
	// Nobody sits at the console, and the agent needs it.
	"getty.target", "getty-static.service", "serial-getty@.service", "console-getty.service", "systemd-firstboot.service",
	// The agent has mounted the root, whatever /etc/fstab says, and /tmp belongs on it.
	"systemd-remount-fs.service", "systemd-fsck-root.service", "systemd-growfs-root.service", "tmp.mount",
	// The agent provides the network, the time and entropy.
	"systemd-networkd-wait-online.service", "NetworkManager-wait-online.service", "systemd-timesyncd.service",
	"systemd-time-wait-sync.service", "systemd-random-seed.service",
	// The clock jumps at a restore, so these would fire in every new sandbox, and some would lock the package manager.
	"apt-daily.timer", "apt-daily-upgrade.timer", "dnf-makecache.timer", "dpkg-db-backup.timer", "e2scrub_all.timer",
	"e2scrub_reap.service", "fstrim.timer", "man-db.timer", "motd-news.timer", "systemd-tmpfiles-clean.timer",
}

// watchedUnits have a watchdog, which would wake an idle guest, and kill them after the host has frozen it.
var watchedUnits = []string{"systemd-journald", "systemd-logind", "systemd-networkd", "systemd-resolved", "systemd-udevd"}

// settings returns the text of each file that adapts systemd to a sandbox. All are in /run, so no disk gets them, and
// files in /etc override them.
func settings() map[string]string {
	limits := fmt.Sprintf("[Manager]\nDefaultLimitNOFILE=%d:%d\nDefaultLimitNPROC=infinity\n", boot.OpenFiles, boot.MaxOpenFiles)
	files := map[string]string{
		// systemd does not start the agent. It adopts it, to learn of its end.
		unitsDir + agentUnit: fmt.Sprintf(`[Unit]
Description=Warren's guest agent
DefaultDependencies=no
IgnoreOnIsolate=yes
RefuseManualStop=yes

[Service]
Type=forking
PIDFile=%s
TimeoutStartSec=infinity
ExecStart=@%[2]s %[3]s started
ExecStopPost=@%[2]s %[3]s ended
`, pidFile, boot.AgentProgram, hookName),
		"/run/systemd/system.conf" + dropIn: limits,
		"/run/systemd/user.conf" + dropIn:   limits,
		// Commands may have a quarter of the PIDs, so some are always left for the agent.
		unitsDir + "system.slice" + dropIn: "[Slice]\nTasksMax=50%\n",
		unitsDir + "user.slice" + dropIn:   "[Slice]\nTasksMax=20%\n",
		// The usual file of this name empties /tmp at boot.
		"/run/tmpfiles.d/tmp.conf":               "d /tmp 1777 root root -\n",
		"/run/systemd/network/00-warren.link":    "[Match]\nMACAddress=" + agentapi.GuestMAC + "\n\n[Link]\nNamePolicy=keep\n",
		"/run/systemd/network/00-warren.network": "[Match]\nMACAddress=" + agentapi.GuestMAC + "\n\n[Link]\nUnmanaged=yes\n",
		"/run/systemd/resolved.conf" + dropIn:    "[Resolve]\nDNS=" + agentapi.GatewayIP + "\n",
		"/run/NetworkManager/conf" + dropIn:      "[main]\ndns=none\n\n[keyfile]\nunmanaged-devices=mac:" + agentapi.GuestMAC + "\n",
	}
	for _, name := range watchedUnits {
		files[unitsDir+name+".service"+dropIn] = "[Service]\nWatchdogSec=0\n"
	}
	return files
}

func configure() (err error) {
	for path, text := range settings() {
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644))
	}
	links := map[string]string{"sysinit.target.wants/" + agentUnit: "../" + agentUnit}
	for _, name := range maskedUnits {
		links[name] = os.DevNull
	}
	for name, target := range links {
		path := unitsDir + name
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), os.RemoveAll(path), os.Symlink(target, path))
	}
	// Without this file systemd assumes a first boot, and enables every unit that the image has left disabled.
	const machineID = "/etc/machine-id"
	if id, readErr := os.ReadFile(machineID); readErr != nil || string(id) == "uninitialized\n" {
		_ = os.WriteFile(machineID, nil, 0o444) // a guest whose disk is full must still boot
	}
	return err
}
