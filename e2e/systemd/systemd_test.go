//go:build linux

// Package systemd_test installs the Debian package and runs its units. That changes the whole
// machine, so it runs only in the lab, with -systemd.
package systemd_test

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/testkit/harness"
)

// shell is root's, without the lab's own copies of the programs.
func shell(t *testing.T, script string) *exec.Cmd {
	cmd := exec.CommandContext(harness.Context(t), "/bin/sh", "-ec", script)
	cmd.Dir, cmd.Env = "/", []string{"PATH=/usr/sbin:/usr/bin", "HOME=/root", "DEB=" + os.Getenv("WARREN_TEST_DEB")}
	return cmd
}

func TestUnitsStartWarrenAndACommandOutlivesTheirRestarts(t *testing.T) {
	if _, err := os.Stat("/run/systemd/system"); err != nil || !harness.Lab() || os.Getenv("WARREN_TEST_DEB") == "" {
		t.Skip("it installs a package: `sudo make test-full` runs it in the lab, with -systemd and WARREN_TEST_DEB")
	}
	sh := func(script string) string {
		t.Helper()
		return harness.Exec(t, shell(t, script)).OK(t)
	}
	await := func(script string) {
		t.Helper()
		harness.Eventually(t, func() error {
			if got := harness.Exec(t, shell(t, script)); got.Code != 0 {
				if failed := sh("systemctl list-units --state=failed --no-legend"); failed != "" {
					t.Fatal(failed)
				}
				return fmt.Errorf("%s: %+v", script, got)
			}
			return nil
		})
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(sh("journalctl --no-pager --lines=80 --unit='warren-*'"))
		}
	})

	// The lab has no network, so Firecracker is where setup would have put it.
	sh(fmt.Sprintf("install -D -t %s %s/firecracker %[2]s/jailer", assetdir.Firecracker(assetdir.Default), os.Getenv("WARREN_TEST_BIN")))
	sh(`dpkg --install "$DEB"`)
	sh("warren setup && warren doctor")
	sh("systemctl enable --now warren-server warren-volumes warren-hostd")
	await("curl --fail --silent --show-error --retry 3 --retry-delay 2 http://127.0.0.1:8000/health")
	if restarts := sh("systemctl show --value --property=NRestarts warren-server warren-volumes warren-hostd"); strings.Trim(restarts, "0\n") != "" {
		t.Errorf("the units came up only after restarts: %q", restarts)
	}
	sh("test -f /etc/needrestart/conf.d/warren.conf")
	if doctor := sh("warren doctor"); strings.Contains(doctor, "raise") || !strings.Contains(doctor, "vm.max_map_count") {
		t.Errorf("hostd has not raised the kernel's limits:\n%s", doctor)
	}
	variables := sh("warren env --data-dir /var/lib/warren-server") + "\n"
	id := sh(variables + "warren start --detach --timeout 2h")

	// The command adds up what it is sent, so only the same process can give the right total.
	const adder = `mkfifo in out; echo ready; total=0; while read n <in; do total=$((total + n)); echo $total >out; done`
	running := shell(t, fmt.Sprintf("%sexec warren exec %s sh -c '%s'", variables, id, adder))
	stream, err := running.StdoutPipe()
	if err == nil {
		err = running.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = running.Process.Kill(), running.Wait() })
	if line, err := bufio.NewReader(stream).ReadString('\n'); line != "ready\n" {
		t.Fatalf("the command printed %q: %v", line, err)
	}

	for i, unit := range []string{"warren-hostd", "warren-server"} {
		mainPID := "systemctl show --value --property=MainPID " + unit
		before := sh(mainPID)
		sh("systemctl daemon-reload && systemctl restart " + unit) // as an upgrade does
		await(fmt.Sprintf("%swarren exec %s true", variables, id))
		total := sh(fmt.Sprintf("%swarren exec --timeout 5m %s sh -c 'echo 1 >in; cat out'", variables, id))
		if after := sh(mainPID); after == before || total != fmt.Sprint(i+1) {
			t.Errorf("%s went from PID %s to %s, and the command's total is %q, want %d", unit, before, after, total, i+1)
		}
	}

	// Whatever stops the storage server pauses the sandbox first.
	for i, stop := range []string{
		"systemctl restart warren-volumes",
		// All in one transaction, so that they stop in the order of a shutdown.
		"systemctl stop warren-server warren-hostd warren-volumes && systemctl start warren-server warren-hostd warren-volumes",
		"systemctl stop warren-hostd && systemctl stop warren-volumes && systemctl start warren-hostd",
	} {
		sh(stop)
		await(fmt.Sprintf("%swarren exec %s true", variables, id))
		total := sh(fmt.Sprintf("%swarren exec --timeout 5m %s sh -c 'echo 1 >in; cat out'", variables, id))
		if total != fmt.Sprint(i+3) {
			t.Errorf("after %q the command's total is %q, want %d", stop, total, i+3)
		}
	}
	if log := sh("journalctl --no-pager --unit=warren-volumes --unit=warren-hostd"); strings.Contains(log, "Failed with result") {
		t.Errorf("a unit failed:\n%s", log)
	}

	// The reloads have left the sandboxes' cgroups usable.
	sh(variables + `warren exec "$(warren start --detach)" true`)
}
