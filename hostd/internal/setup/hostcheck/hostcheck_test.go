package hostcheck

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/vm/network"
)

func write(t *testing.T, path, content string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o755); err != nil {
		t.Fatal(err)
	}
}

func expect(t *testing.T, got Result, status Status, detail string) {
	t.Helper()
	if got.Status != status || !strings.Contains(got.Detail, detail) || (got.Fix == "") != (status == OK) {
		t.Errorf("got %+v, want %s with %q, and a fix unless it is ok", got, status, detail)
	}
}

func TestVMMFollowsTheHostAndTheFlag(t *testing.T) {
	usable, pvm, absent := KVMState{Kind: Usable}, KVMState{Kind: PVM}, KVMState{Kind: Absent, Reason: "it is off"}
	for _, c := range []struct {
		flag          string
		customKernel  bool
		state         KVMState
		want, wantErr string
	}{
		{"auto", false, usable, "firecracker", ""},
		{"auto", false, pvm, "", "--vmm qemu"},
		{"auto", true, pvm, "firecracker", ""},
		{"auto", true, absent, "", "it is off. --vmm qemu"},
		{"", false, absent, "", "it is off. --vmm qemu"},
		{"qemu", false, absent, "qemu", ""},
		{"qemu", false, usable, "qemu", ""},
		{"firecracker", false, usable, "firecracker", ""},
		{"firecracker", true, pvm, "firecracker", ""},
		{"firecracker", false, pvm, "", "--kernel"},
		{"firecracker", true, absent, "", "it is off"},
		{"xen", false, usable, "", `"xen"`},
	} {
		got, err := chooseVMM(c.flag, c.customKernel, c.state)
		if got != c.want || (err == nil) != (c.wantErr == "") || (err != nil && !strings.Contains(err.Error(), c.wantErr)) {
			t.Errorf("%+v: got %q, %v", c, got, err)
		}
	}
}

func TestRunOnABareHostNamesEachFixAndWritesNothing(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	results := map[string]Result{}
	for _, r := range Run(Options{AssetsDir: filepath.Join(dir, "assets"), AgentPath: filepath.Join(dir, "warren-guest")}) {
		results[r.Name] = r
		if r.Detail == "" || (r.Fix == "") != (r.Status == OK) {
			t.Errorf("%+v lacks a detail or a fix", r)
		}
	}
	expect(t, results["assets"], Fail, dir)
	expect(t, results["setup tools"], Fail, "mmdebstrap")
	vmm, _ := ChooseVMM(OrEmulator("auto", false, KVM()), false)
	expect(t, results[vmm], Fail, "PATH")
	if entries, _ := os.ReadDir(dir); len(entries) > 0 {
		t.Errorf("the checks made %v", entries)
	}
}

func TestFirecrackerMustBeRecentAndMatchItsJailer(t *testing.T) {
	for _, c := range []struct {
		firecracker, jailer string
		status              Status
		detail              string
	}{
		{"v1.16.1", "v1.16.1", OK, "1.16.1"},
		{"v2.0.0", "v2.0.0", OK, "2.0.0"},
		{"v1.9.0", "v1.9.0", Fail, "1.16 or later"},
		{"v1.16.1", "v1.15.0", Fail, "1.15.0"},
		{"unknown", "v1.16.1", Fail, "no version"},
	} {
		dir := t.TempDir()
		t.Setenv("PATH", dir)
		write(t, filepath.Join(dir, "firecracker"), "#!/bin/sh\necho Firecracker "+c.firecracker)
		write(t, filepath.Join(dir, "jailer"), "#!/bin/sh\necho Jailer "+c.jailer)
		expect(t, checkFirecracker(dir), c.status, c.detail)
	}
}

func TestCgroupsNeedEveryControllerInOneVersion(t *testing.T) {
	dir := t.TempDir()
	unified := "cgroup2 " + dir + " cgroup2 rw,nosuid 0 0\n"
	cpu, memory := "cgroup /c cgroup rw,cpu,cpuacct 0 0\n", "cgroup /m cgroup rw,memory 0 0\ncgroup /p cgroup rw,pids 0 0\n"
	for _, c := range []struct {
		mounts, controllers string
		status              Status
		detail              string
	}{
		{unified, "cpuset cpu io memory pids\n", OK, "v2"},
		{unified, "cpu memory\n", Fail, "pids"},
		{unified + cpu + memory, "hugetlb\n", OK, "v1"},
		{unified, "cpuset memory pids\n", Fail, "cpu"},
		{unified + cpu, "memory pids\n", Fail, "memory"},
		{strings.Replace(unified, " rw", " ro", 1), "cpu memory pids\n", Fail, "writable"},
	} {
		write(t, filepath.Join(dir, "mounts"), c.mounts)
		write(t, filepath.Join(dir, "cgroup.controllers"), c.controllers)
		expect(t, checkCgroups(filepath.Join(dir, "mounts")), c.status, c.detail)
	}
}

func TestPVMNeedsAGuestKernelThatIsELF(t *testing.T) {
	expect(t, checkKVM(KVMState{Kind: PVM}, "auto", true, false), Warn, "emulator")
	expect(t, checkKVM(KVMState{Kind: PVM}, "auto", true, true), OK, "PVM")
	image := filepath.Join(t.TempDir(), "bzImage")
	write(t, image, "MZ, and then a compressed kernel")
	results := Run(Options{AssetsDir: t.TempDir(), Kernel: image})
	expect(t, results[len(results)-1], Fail, "ELF")
	expect(t, checkGuestKernel("/proc/self/exe"), OK, "exe")
}

func TestAContainersOwnNamespacesAreReported(t *testing.T) {
	for _, c := range []struct {
		pid, cgroup string
		status      Status
		detail      string
	}{
		{"4026531836", "4026531835", OK, "outlive"},
		{"4026532200", "4026531835", Warn, "pid"},
		{"4026531836", "4026532201", Warn, "cgroup"},
	} {
		dir := t.TempDir()
		for kind, inode := range map[string]string{"pid": c.pid, "cgroup": c.cgroup} {
			if err := os.Symlink(kind+":["+inode+"]", filepath.Join(dir, kind)); err != nil {
				t.Fatal(err)
			}
		}
		expect(t, checkNamespaces(dir), c.status, c.detail)
	}
}

func TestOldKernelsAndFullDisksAreReported(t *testing.T) {
	expect(t, checkKernel("5.4.0-216-generic"), Fail, "5.4.0")
	expect(t, checkKernel("5.15.0"), Warn, "5.15.0")
	expect(t, checkKernel("6.12.122+deb12-cloud-amd64"), OK, "6.12")
	expect(t, judgeDiskSpace("/d", 0.5), Fail, "0.5 GiB")
	expect(t, judgeDiskSpace("/d", 5), Warn, "5.0 GiB")
	expect(t, judgeDiskSpace("/d", 50), OK, "/d")
}

func TestAnotherFirewallsDropPolicyIsReported(t *testing.T) {
	runtime.LockOSThread() // never unlocked: the thread and its namespace end with the test
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		t.Skipf("needs root for a network namespace: %v", err)
	}
	conn := new(nftables.Conn)
	drop := func(family nftables.TableFamily, hook *nftables.ChainHook, name string) Result {
		policy := nftables.ChainPolicyDrop
		conn.AddChain(&nftables.Chain{
			Name: name, Table: conn.AddTable(&nftables.Table{Name: "filter", Family: family}),
			Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: nftables.ChainPriorityFilter, Policy: &policy,
		})
		if err := conn.Flush(); err != nil {
			t.Fatal(err)
		}
		chains, err := conn.ListChains()
		if err != nil {
			t.Fatal(err)
		}
		return judgeForwarding(chains, false)
	}
	expect(t, checkNftables(), OK, "")
	if tables, err := conn.ListTables(); err != nil || len(tables) > 0 {
		t.Errorf("the check left the tables %v (%v)", tables, err)
	}
	expect(t, drop(nftables.TableFamilyIPv4, nftables.ChainHookInput, "INPUT"), OK, "")
	expect(t, drop(nftables.TableFamilyIPv4, nftables.ChainHookForward, "FORWARD"), Warn, "chain FORWARD of table filter")
	expect(t, judgeForwarding(nil, true), Warn, "legacy")
}

func TestAKernelThatRefusesARuleIsReportedWithItsModules(t *testing.T) {
	noRedirect, noRules := judgeNftables(fmt.Errorf("%w: %w", network.ErrNoRedirect, unix.ENOENT)), judgeNftables(unix.ENOENT)
	expect(t, noRedirect, Warn, "rules on domains")
	expect(t, noRules, Fail, "")
	expect(t, judgeNftables(unix.EPERM), Warn, "not allowed")
	if noRedirect.Fix != "sudo modprobe nft_redir" || !strings.Contains(noRules.Fix, "nft_connlimit") {
		t.Errorf("the fixes are %q and %q", noRedirect.Fix, noRules.Fix)
	}
}
