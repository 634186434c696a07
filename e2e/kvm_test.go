package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testnet"
)

func TestWithoutKVMHostdRefusesToStartAndSetupAndDoctorSaySo(t *testing.T) {
	needPrograms(t, "unshare")
	hostd := harness.Bin(t, "warren-hostd")
	harness.Bin(t, "warren-guest")
	withoutKVM := func(args ...string) harness.Result {
		const hide = `[ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm; exec "$@"`
		cmd := exec.CommandContext(harness.Context(t), "unshare", append([]string{"--mount", "sh", "-ec", hide, "sh", hostd}, args...)...)
		cmd.Env = append(os.Environ(), "WARREN_VMM=")
		return harness.Exec(t, cmd)
	}
	for _, c := range []struct {
		args []string
		code int
		want []string
	}{
		{[]string{"--data-dir", filepath.Join(testnet.Dir(), "no-kvm"), "--store", t.TempDir()}, 1, []string{"/dev/kvm", "--vmm qemu"}},
		{[]string{"setup"}, 0, []string{"Ready for `warren dev`", "/dev/kvm", "--vmm qemu"}},
		{[]string{"setup", "--vmm", "qemu"}, 0, []string{"Ready to run sandboxes on qemu"}},
		{[]string{"setup", "--firecracker-version", "1.17.0"}, 1, []string{"needs --firecracker-sha256"}},
		{[]string{"doctor", "--vmm", "firecracker"}, 1, []string{"Firecracker cannot run sandboxes"}},
	} {
		got := withoutKVM(c.args...)
		for _, want := range c.want {
			if got.Code != c.code || !strings.Contains(got.Stdout+got.Stderr, want) {
				t.Errorf("%q: got %+v, want status %d and %q", c.args, got, c.code, want)
			}
		}
	}
	if got := withoutKVM("doctor"); !strings.Contains(got.Stdout, "hostd refuses to start") {
		t.Errorf("doctor printed %+v", got)
	}
}
