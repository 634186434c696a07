// Package assets prepares and finds what guests boot from: the kernel, the initramfs with the
// guest agent, the base image, and Firecracker. Package assetdir has the layout of the files.
package assets

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/warren-vm/warren/internal/machine/assetdir"
)

// DefaultDir is where the assets are unless a flag names another directory.
const DefaultDir = assetdir.Default

const runSetup = "run `sudo warren setup`"

// Options says what Setup prepares.
type Options struct {
	// Dir is DefaultDir if empty.
	Dir string
	// AgentPath is the warren-guest program. If it is empty, the initramfs is left to Load.
	AgentPath string
	// Firecracker asks for a release to be downloaded: the one that was last named, or else the pinned one.
	Firecracker bool
	// FirecrackerVersion and FirecrackerSHA256 name a release, and imply Firecracker.
	FirecrackerVersion, FirecrackerSHA256 string
	// Mirror is the URL of a Debian mirror, optionally followed by a comma and the URL of its
	// security archive, which is otherwise the first with "-security" appended. If it is empty,
	// WARREN_DEBIAN_MIRROR applies, and then mmdebstrap's default.
	Mirror string
	// Progress receives a line for each step. It may be nil.
	Progress io.Writer
}

// Set holds the absolute paths of the files that a guest boots from.
type Set struct {
	// Kernel is an ELF vmlinux with a PVH entry point.
	Kernel string
	// Initramfs stays in place for as long as this process lives.
	Initramfs string
	// BaseImage is a sparse ext4 image of hostrpc.BaseDiskMiB.
	BaseImage string
}

// Setup makes whatever is missing. Each part appears whole or not at all, and concurrent calls
// wait for one another. With nothing missing it needs no network.
func Setup(ctx context.Context, o Options) error {
	dir, err := filepath.Abs(cmp.Or(o.Dir, DefaultDir))
	if err != nil {
		return err
	}
	if o.AgentPath != "" { // fail now, not after the download
		if _, err := readAgent(o.AgentPath); err != nil {
			return err
		}
	}
	var firecracker release
	if o.Firecracker || o.FirecrackerVersion != "" || o.FirecrackerSHA256 != "" {
		if firecracker, err = wantedRelease(dir, o.FirecrackerVersion, o.FirecrackerSHA256); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return fmt.Errorf("make the assets directory: %w", err)
	}
	report := progress{o.Progress}
	lock, err := lockDir(ctx, dir, func() { report.printf("Waiting for another setup of %s", dir) })
	if err != nil {
		return err
	}
	defer func() { _ = lock.Close() }()

	if debian := assetdir.DebianIn(dir); debian.Check() != nil {
		mirror := cmp.Or(o.Mirror, os.Getenv("WARREN_DEBIAN_MIRROR"))
		err := publish(dir, string(debian), func(out, scratch string) error {
			return makeDebian(ctx, assetdir.Debian(out), scratch, mirror, report)
		})
		if err != nil {
			return fmt.Errorf("make the guest kernel and the base image: %w", err)
		}
	}
	if firecracker.version != "" {
		if err := ensureFirecracker(ctx, dir, firecracker, report); err != nil {
			return err
		}
	}
	if o.AgentPath != "" {
		_, err = Load(dir, o.AgentPath)
	}
	return err
}

// Load returns the assets in dir, and makes the initramfs if this build of the agent has none yet.
// It needs no network. If Setup has not run, the error names `warren setup`.
func Load(dir, agentPath string) (Set, error) {
	dir, err := filepath.Abs(cmp.Or(dir, DefaultDir))
	if err != nil {
		return Set{}, err
	}
	if err := Check(dir, agentPath); err != nil {
		return Set{}, err
	}
	archive, err := ensureInitramfs(dir, agentPath)
	if err != nil {
		return Set{}, fmt.Errorf("make the initramfs: %w", err)
	}
	debian := assetdir.DebianIn(dir)
	return Set{Kernel: debian.Kernel(), Initramfs: archive, BaseImage: debian.BaseImage()}, nil
}

// ErrNotSetUp means that Setup has not finished in a directory, or that files were removed since.
var ErrNotSetUp = errors.New("the guest kernel or the base image is missing")

// Check says whether Load has what it needs, and writes nothing. It returns ErrNotSetUp, or an
// error about the agent.
func Check(dir, agentPath string) error {
	if err := assetdir.DebianIn(cmp.Or(dir, DefaultDir)).Check(); err != nil {
		return fmt.Errorf("%w (%w): %s", ErrNotSetUp, err, runSetup)
	}
	_, err := readAgent(agentPath)
	return err
}

// FindFirecracker returns the release that Setup chose, or else the programs on PATH. The
// paths are absolute and free of links. The error names `warren setup`.
func FindFirecracker(dir string) (firecracker, jailer string, err error) {
	firecracker, jailer, err = assetdir.FindFirecracker(cmp.Or(dir, DefaultDir))
	if err != nil {
		return "", "", fmt.Errorf("%w: %s", err, runSetup)
	}
	return firecracker, jailer, nil
}

type progress struct{ w io.Writer }

func (p progress) printf(format string, args ...any) {
	if p.w != nil {
		_, _ = fmt.Fprintf(p.w, format+"\n", args...)
	}
}
