package microvm

import (
	"context"
	"fmt"
	"slices"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// WithDrives returns a source that has the drives as well. Call release once a VM has started from it.
func (h *Host) WithDrives(ctx context.Context, from Source, drives []hostrpc.Drive) (_ Source, release func(), _ error) {
	if len(drives) == 0 {
		return from, func() {}, nil
	}
	to := Source{Capture: storageapi.NewScratchID(), Meta: from.Meta}
	to.Meta.Drives, to.Meta.FreshFrom = slices.Clone(from.Meta.Drives), ""
	req := storageapi.ComposeRequest{Capture: to.Capture, From: from.Capture}
	for _, d := range drives {
		i := slices.IndexFunc(to.Meta.Drives, func(old hostrpc.Drive) bool { return old.Path == d.Path })
		if i < 0 {
			i, to.Meta.Drives = len(to.Meta.Drives), append(to.Meta.Drives, d)
		}
		to.Meta.Drives[i] = d
		req.Drives = append(req.Drives, storageapi.DriveSource{Index: i + 1, Capture: d.Capture, ReadOnly: d.ReadOnly})
	}
	if n := len(to.Meta.Drives); n > hostrpc.MaxDrives {
		return from, nil, rpc.Errorf(rpc.Invalid, "that makes %d drives with the parent's, and the limit is %d", n, hostrpc.MaxDrives)
	}
	req.Meta = to.Meta.Encode()
	// The call must not be cancelled, or the server could create the capture after its release.
	if _, err := storageapi.Compose.Call(context.WithoutCancel(ctx), h.Storage, req); err != nil {
		return from, nil, fmt.Errorf("attach the drives: %w", err)
	}
	return to, func() {
		if _, err := hostrpc.Forget.Call(context.WithoutCancel(ctx), h.Storage, hostrpc.CaptureList{Captures: []string{to.Capture}}); err != nil {
			h.Logger.Warn("cannot discard a scratch capture", "capture", to.Capture, "error", err)
		}
	}, nil
}

// mountDrives mounts the extra drives after a boot. A restored guest has them mounted already.
func (v *VM) mountDrives(ctx context.Context) error {
	for i, d := range v.Meta.Drives {
		if _, err := callAgent(ctx, v, agentapi.MountDrive, agentapi.Mount{Drive: i + 1, Path: d.Path, ReadOnly: d.ReadOnly}); err != nil {
			return fmt.Errorf("mount the drive at %q: %w", d.Path, err)
		}
	}
	return nil
}
