package boot

import (
	"encoding/binary"
	"os"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestOrdinaryProcessIsNotInit(t *testing.T) {
	if IsInit() {
		t.Error("a test would be allowed to switch the root")
	}
}

func TestLastKernelParameterWins(t *testing.T) {
	if got := parameter("warren.root=/dev/vda quiet warren.root=/dev/vdb xwarren.root=no\n", "warren.root"); got != "/dev/vdb" {
		t.Errorf("got %q", got)
	}
}

func TestEtcKeepsHostsAndReplacesALinkedResolver(t *testing.T) {
	etc := t.TempDir()
	ensure.NoError(t, os.WriteFile(etc+"/hosts", []byte("127.0.0.1 localhost # sandbox\n10.0.0.1 db"), 0o644),
		os.Symlink("../run/systemd/resolve/stub-resolv.conf", etc+"/resolv.conf"))
	for range 2 { // each cold boot writes them
		ensure.NoError(t, writeEtc(etc))
	}
	for name, want := range map[string]string{
		"hosts":       "127.0.0.1 localhost # sandbox\n10.0.0.1 db\n::1\tlocalhost\n127.0.1.1\tsandbox\n",
		"resolv.conf": "nameserver 169.254.77.1\n",
		"hostname":    "sandbox\n",
	} {
		if got, err := os.ReadFile(etc + "/" + name); err != nil || string(got) != want {
			t.Errorf("%s: %q, %v; want %q", name, got, err, want)
		}
	}
}

func TestLoginLimitsYieldToTheImagesOwn(t *testing.T) {
	dir := t.TempDir()
	ensure.NoError(t, os.WriteFile(dir+"/limits.conf", []byte("#* hard nofile 1\n* soft nofile 4096\nroot - nproc 99\n"), 0o644), writeLoginLimits(dir))
	_, got, _ := strings.Cut(string(ensure.Value(os.ReadFile(dir+"/limits.d/00-warren.conf"))), "\n")
	if want := "* hard nofile 1048576\n* soft nproc unlimited\n* hard nproc unlimited\nroot soft nofile 65536\nroot hard nofile 1048576\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestMeasureComparesTheFileSystemWithItsDrive(t *testing.T) {
	path, drive := t.TempDir()+"/drive", make([]byte, 100*4096+512)
	ensure.NoError(t, os.WriteFile(path, drive, 0o644))
	if _, _, err := measure(path); err == nil {
		t.Error("a blank drive passed for ext4")
	}
	binary.LittleEndian.PutUint32(drive[1024+0x04:], 60)
	binary.LittleEndian.PutUint32(drive[1024+0x18:], 2)
	binary.LittleEndian.PutUint16(drive[1024+0x38:], 0xef53)
	ensure.NoError(t, os.WriteFile(path, drive, 0o644))
	if have, room, err := measure(path); have != 60 || room != 100 || err != nil {
		t.Errorf("got %d of %d blocks, %v", have, room, err)
	}
}

func TestMemoryFullOfCacheIsNotExhausted(t *testing.T) {
	const limit, current = "1000000000", "999990000"
	if exhausted(limit, current, "anon 100000000\ninactive_file 890000000\nactive_file 9000000\n") {
		t.Error("a command that streams files would be killed")
	}
	if !exhausted(limit, current, "anon 500000000\nfile 499000000\nshmem 497000000\ninactive_file 2000000\nactive_file 0\n") {
		t.Error("a guest with 2 MB of cache left would thrash on")
	}
	if exhausted("max", current, "anon 999990000\n") {
		t.Error("a guest without a limit counts as exhausted")
	}
}
