package treediff

import (
	"context"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// CompareDrives implements agentapi.CompareDrives. The drives stay mounted, since the guest ends next.
func CompareDrives(ctx context.Context, req agentapi.CompareRequest) (agentapi.CompareReply, error) {
	// /dev is in memory whatever the image, and no image has a say in it.
	const before, after = "/dev/before", "/dev/after"
	for device, dir := range map[string]string{"/dev/vdb": before, "/dev/vdc": after} {
		if err := os.Mkdir(dir, 0o700); err != nil {
			return agentapi.CompareReply{}, err
		}
		// ext4 replays the journal also for a read-only mount.
		if err := unix.Mount(device, dir, "ext4", unix.MS_RDONLY|unix.MS_NODEV|unix.MS_NOSUID|unix.MS_NOEXEC, "errors=continue"); err != nil {
			return agentapi.CompareReply{}, fmt.Errorf("mount the file system for %s: %w", dir, err)
		}
	}
	return compare(ctx, before, after, req)
}
