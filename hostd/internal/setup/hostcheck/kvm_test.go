package hostcheck

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

// dirWith returns a directory with one file.
func dirWith(t *testing.T, name, content string) string {
	t.Helper()
	dir := t.TempDir()
	ensure.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
	write(t, filepath.Join(dir, name), content)
	return dir
}

func TestDoctorSaysWhatHostdWillDoWithoutKVM(t *testing.T) {
	for _, kind := range []KVMState{{Kind: Absent}, {Kind: PVM}} {
		expect(t, checkKVM(kind, "auto", true, false), Warn, "hostd refuses to start")
		expect(t, checkKVM(kind, "qemu", true, false), Warn, "not a security boundary")
		expect(t, checkKVM(kind, "firecracker", true, false), Fail, "cannot run")
	}
	expect(t, checkKVM(KVMState{Kind: Usable}, "auto", true, false), OK, "")
	expect(t, checkKVM(KVMState{Kind: Usable}, "qemu", true, false), Warn, "not a security boundary")
}

func TestSetupPreparesFirecrackerIfItCanRunOrIsAskedFor(t *testing.T) {
	pvm := KVMState{Kind: PVM}
	got := []string{
		OrEmulator("auto", false, pvm), OrEmulator("", false, KVMState{Kind: Absent}),
		OrEmulator("firecracker", false, pvm), OrEmulator("auto", true, pvm), OrEmulator("auto", false, KVMState{Kind: Usable}),
	}
	if want := "qemu qemu firecracker auto auto"; strings.Join(got, " ") != want {
		t.Errorf("got %q, want %s", got, want)
	}
}

func TestNestedVirtualizationIsReported(t *testing.T) {
	expect(t, checkNested(dirWith(t, "kvm_intel/parameters/nested", "Y\n")), Warn, "kvm_intel")
	expect(t, checkNested(dirWith(t, "kvm_amd/parameters/nested", "1\n")), Warn, "kvm_amd")
	expect(t, checkNested(dirWith(t, "kvm_intel/parameters/nested", "N\n")), OK, "")
	expect(t, checkNested(dirWith(t, "kvm_amd/parameters/nested", "0\n")), OK, "")
	expect(t, checkNested(t.TempDir()), OK, "")
}

func TestFavordynmodsIsRecommendedWhereItHelps(t *testing.T) {
	const v1, v2 = "cgroup /sys/fs/cgroup/cpu cgroup rw,cpu 0 0\n", "cgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0\n"
	for _, c := range []struct{ release, mounts, hugePages, wantFix string }{
		{"6.1.0-37-amd64", v2, "N", "remount,favordynmods"},
		{"6.8.0", v1 + v2, "Y", "cgroup_favordynmods=true"},
		{"6.1.0", strings.Replace(v2, "rw,", "rw,favordynmods,", 1), "N", ""},
		{"6.1.0", v2, "never", ""},
		{"5.15.0", v2, "N", ""},
		{"6.14.0", v2, "N", ""},
	} {
		got := checkCgroupLock(c.release, filepath.Join(dirWith(t, "mounts", c.mounts), "mounts"), dirWith(t, "kvm/parameters/nx_huge_pages", c.hugePages+"\n"))
		if (got.Status == OK) != (c.wantFix == "") || !strings.Contains(got.Fix, c.wantFix) {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}

func TestALowLimitIsAWarningOnlyIfHostdCannotRaiseIt(t *testing.T) {
	limit := Limit{"vm.max_map_count", 1000, "it hurts"}
	expect(t, checkLimit(dirWith(t, "vm/max_map_count", "1000\n"), limit), OK, "1000")
	expect(t, checkLimit(t.TempDir(), limit), OK, "not loaded")
	low := dirWith(t, "vm/max_map_count", "999\n")
	expect(t, checkLimit(low, limit), OK, "999; hostd raises it to 1000")
	ensure.NoError(t, os.Chmod(limit.Path(low), 0o444))
	expect(t, checkLimit(low, limit), Warn, "999, so it hurts")
}
