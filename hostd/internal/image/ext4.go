package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	blockBytes    = 4096
	bytesPerInode = 16384
	// A disk grows in steps, and has at least this much room left.
	roomMiB    = 4096
	maxDiskMiB = 1 << 20

	// features is spelled out so that the host's mke2fs.conf has no say.
	features = "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg," +
		"sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"
)

// usage is what a file system holds.
type usage struct {
	Bytes int64 `json:"bytes"`
	Files int64 `json:"files"`
}

// diskMiB returns the size of a disk that holds this much. It depends on nothing else, so a layer
// is the same under whichever image it is first converted for.
func (u usage) diskMiB() (int, error) {
	bytes := max(u.Bytes+u.Bytes/32+u.Files*blockBytes/4, u.Files*bytesPerInode) // with the file system's own tables
	mib := max(hostrpc.BaseDiskMiB, (bytes>>20+2*roomMiB-1)/roomMiB*roomMiB)
	if mib > maxDiskMiB {
		return 0, rpc.Errorf(rpc.Invalid, "too large: the image needs a disk of %d GiB, and the limit is %d", mib>>10, maxDiskMiB>>10)
	}
	return int(mib), nil
}

// makeEmpty commits a file system with nothing in it. Its inode tables count as zeroed, or each
// guest would zero them into its own layer.
func (c *Converter) makeEmpty(ctx context.Context, capture string) (meta diskMeta, err error) {
	meta.Machine.DiskMiB = hostrpc.BaseDiskMiB
	disk, err := os.CreateTemp(c.scratchDir(), "empty-")
	if err != nil {
		return meta, err
	}
	defer os.Remove(disk.Name())
	if err := errors.Join(disk.Truncate(hostrpc.BaseDiskMiB<<20), disk.Close()); err != nil {
		return meta, err
	}
	err = e2fsprogs(ctx, "mke2fs", "-q", "-F", "-t", "ext4", "-O", features, "-b", fmt.Sprint(blockBytes), "-I", "256",
		"-i", fmt.Sprint(bytesPerInode), "-m", "0", "-L", "warren-image", "-E", "lazy_itable_init=0,lazy_journal_init=1,root_owner=0:0", disk.Name())
	if err != nil {
		return meta, err
	}
	used, err := withMount(disk.Name(), func(root *os.File) error {
		return unix.Unlinkat(int(root.Fd()), "lost+found", unix.AT_REMOVEDIR)
	})
	if err != nil {
		return meta, err
	}
	meta.Usage = &used
	// The call must not be cancelled, since the file is removed when it returns.
	_, err = storageapi.Import.Call(context.WithoutCancel(ctx), c.storage, storageapi.ImportRequest{Capture: capture, Path: disk.Name(), Meta: meta.encode()})
	return meta, storageError(err)
}

// grow makes a file system that is not mounted fill its drive. The new inode tables are left
// unwritten. Growing it while mounted would take a capability that hosts in containers lack.
func grow(ctx context.Context, drive string) error {
	// Without -f it asks for a check first, only because the file system has been mounted.
	return e2fsprogs(ctx, "resize2fs", "-f", drive)
}

func e2fsprogs(ctx context.Context, program string, args ...string) error {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append(os.Environ(), "RESIZE2FS_FORCE_LAZY_ITABLE_INIT=1")
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("run %s, of the package e2fsprogs: %w: %s", program, err, strings.TrimSpace(string(output)))
	}
	return nil
}
