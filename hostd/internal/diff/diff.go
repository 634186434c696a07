// Package diff lists the files in which a sandbox differs from its template or a snapshot. The host reads no file
// system for that: it boots a guest of its own with copies of both drives, whose agent compares them.
package diff

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Sandboxes is the part of sandbox.Manager that a diff needs.
type Sandboxes interface {
	Capture(context.Context, hostrpc.CaptureRequest) (hostrpc.CaptureSize, error)
	StartHelper(context.Context, microvm.Spec) (*microvm.VM, error)
}

// Differ implements hostrpc.Diff.
type Differ struct {
	host      *microvm.Host
	sandboxes Sandboxes
	turns     chan struct{}
}

// New returns a differ that works on up to parallel diffs at once. The others wait.
func New(host *microvm.Host, sandboxes Sandboxes, parallel int) *Differ {
	return &Differ{host: host, sandboxes: sandboxes, turns: make(chan struct{}, parallel)}
}

// Diff implements hostrpc.Diff.
func (d *Differ) Diff(ctx context.Context, req hostrpc.DiffRequest) (result hostrpc.DiffResult, err error) {
	select {
	case d.turns <- struct{}{}:
		defer func() { <-d.turns }()
	case <-ctx.Done():
		return result, context.Cause(ctx)
	}
	j := &job{host: d.host, sandboxes: d.sandboxes}
	defer j.forgetScratch(ctx)
	if req.Capture == "" {
		req.Capture = j.newScratch()
		if _, err := d.sandboxes.Capture(ctx, hostrpc.CaptureRequest{VM: req.VM, Capture: req.Capture, DiskOnly: true}); err != nil {
			return result, err
		}
	}
	after, err := j.flushed(ctx, req.Capture)
	before := after
	if err == nil && req.Base != "" {
		before, err = j.flushed(ctx, req.Base)
	}
	if err != nil {
		return result, err
	}

	// Each drive's changes are listed under the path at which the sandbox has it.
	mountsBefore, mountsAfter := mountPoints(before), mountPoints(after)
	mounts := slices.Compact(slices.Sorted(slices.Values(slices.Concat(mountsBefore, mountsAfter))))
	var holder string // of req.Path
	for _, mount := range mounts {
		if contains(mount, req.Path) {
			holder = mount
		}
	}
	for _, mount := range mounts {
		inside := "/"
		if mount == holder {
			inside = path.Join("/", strings.TrimPrefix(req.Path, mount))
		} else if !contains(req.Path, mount) {
			continue
		}
		was, is := slices.Index(mountsBefore, mount), slices.Index(mountsAfter, mount)
		if was < 0 || is < 0 {
			return result, rpc.Errorf(rpc.Invalid, "only one of the sandbox and the snapshot has a drive at %q; compare a path outside it", mount)
		}
		drives := storageapi.PairRequest{
			Before: storageapi.DriveOf{Capture: before.Capture, Index: was, Template: req.Base == ""},
			After:  storageapi.DriveOf{Capture: after.Capture, Index: is},
		}
		part, err := j.compare(ctx, drives, after.Meta.Machine.DiskMiB, inside)
		if errors.Is(err, errNoSuchPath) {
			return result, rpc.Errorf(rpc.Invalid, "%.300q is on the disks of neither side, or is reached through a symbolic link", req.Path)
		} else if err != nil {
			return result, fmt.Errorf("compare the drive at %q: %w", mount, err)
		}
		result = join(result, part, mount)
	}
	return result, nil
}

// mountPoints returns where the guest has each of its drives, by index.
func mountPoints(s microvm.Source) []string {
	mounts := []string{"/"}
	for _, d := range s.Meta.Drives {
		mounts = append(mounts, path.Clean(d.Path))
	}
	return mounts
}

// contains reports whether a clean, absolute path is the directory or is below it.
func contains(dir, file string) bool {
	return dir == "/" || file == dir || strings.HasPrefix(file, dir+"/")
}

// join adds the changes of the drive at mount, and keeps the result in order and within its limits.
func join(result, part hostrpc.DiffResult, mount string) hostrpc.DiffResult {
	for _, c := range part.Changes {
		if mount != "/" {
			c.Path = append([]byte(mount), bytes.TrimSuffix(c.Path, []byte("/"))...)
		}
		result.Changes = append(result.Changes, c)
	}
	// A slash sorts first, so that a directory's files follow it directly.
	rank := func(b byte) int {
		if b == '/' {
			return -1
		}
		return int(b)
	}
	slices.SortStableFunc(result.Changes, func(a, b hostrpc.FileChange) int {
		return slices.CompareFunc(a.Path, b.Path, func(x, y byte) int { return cmp.Compare(rank(x), rank(y)) })
	})
	pathBytes := 0
	for i, c := range result.Changes {
		if pathBytes += len(c.Path); i == hostrpc.MaxChanges || pathBytes > hostrpc.MaxChangePathBytes {
			return hostrpc.DiffResult{Changes: result.Changes[:i], Truncated: true}
		}
	}
	result.Truncated = result.Truncated || part.Truncated
	return result
}
