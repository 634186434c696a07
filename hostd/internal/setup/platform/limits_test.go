package platform

import (
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/setup/hostcheck"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestLimitsAreRaisedAndNeverLowered(t *testing.T) {
	files := []string{"vm/max_map_count", "net/netfilter/nf_conntrack_max", "net/netfilter/nf_conntrack_buckets"}
	const usual = "65530 262144 262144"
	for name, c := range map[string]struct {
		vmm          string
		sandboxes    int
		mode         fs.FileMode
		before, want string
		warnings     int
	}{
		// 2^26 ranges of 16 KiB in 1 TiB, and 8,192 flows for each sandbox.
		"Firecracker":       {"firecracker", 1024, 0o644, usual, "67174400 8650752 2162688", 0},
		"a small QEMU host": {"qemu", 32, 0o644, usual, "65530 524288 262144", 0},
		"no bound":          {"qemu", 1 << 60, 0o644, usual, "65530 268697600 67174400", 0},
		"already higher":    {"firecracker", 32, 0o644, "2147483642 0 1048576", "2147483642 0 1048576", 0},
		"read-only":         {"firecracker", 1024, 0o444, usual, usual, 3},
	} {
		dir := t.TempDir()
		for i, value := range strings.Fields(c.before) {
			path := filepath.Join(dir, files[i])
			ensure.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(value+"\n"), c.mode))
		}
		var log strings.Builder
		RaiseLimits(dir, hostcheck.Limits(c.vmm, c.sandboxes), slog.New(slog.NewTextHandler(&log, nil)))
		var got []string
		for _, file := range files {
			got = append(got, strings.TrimSpace(string(ensure.Value(os.ReadFile(filepath.Join(dir, file))))))
		}
		if strings.Join(got, " ") != c.want || strings.Count(log.String(), "sudo sysctl -w") != c.warnings {
			t.Errorf("%s: got %s, want %s and %d warnings:\n%s", name, got, c.want, c.warnings, &log)
		}
	}
}
