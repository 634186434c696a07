// Package block chooses the front end of a host's drives.
package block

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/bench/diskload"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/jsonfile"
	"github.com/warren-vm/warren/internal/version"
)

const (
	recordFile = "block.json"
	areaBytes  = 8 << 20
	rounds     = 3
	// worthwhile is the highest ratio of ublk's time to FUSE's at which ublk is chosen. A tie goes to FUSE, which needs no
	// device and no thread for each drive.
	worthwhile = 0.9
)

// record is a stored measurement. It is valid while its key stays the same.
type record struct {
	key
	// Ratio is ublk's time over FUSE's.
	Ratio float64 `json:"ratio"`
}

type key struct {
	Version int    `json:"version"`
	Kernel  string `json:"kernel"`
	Warren  string `json:"warren"`
}

// Choose returns what slots are to ask for, given hostd's flag. Auto leaves the choice to the
// storage server's flag, and then to a measurement.
func Choose(ctx context.Context, files slot.ServedFiles, flag storageapi.Block, log *slog.Logger) (storageapi.Block, error) {
	chosen := func(block storageapi.Block, why string) {
		log.Info("chose the front end for drives", "block", block, "reason", why)
	}
	if flag == storageapi.FUSE {
		chosen(flag, "--block")
		return flag, nil
	}
	support, err := storageapi.DescribeBlock.Call(ctx, files.Client, rpc.Empty{})
	if err != nil {
		return "", fmt.Errorf("ask the storage server for its front ends: %w", err)
	}
	switch forced := flag == storageapi.Ublk || support.Block == storageapi.Ublk; {
	case forced && support.NoUblk != "":
		return "", fmt.Errorf("--block ublk: %s", support.NoUblk)
	case forced:
		chosen(storageapi.Ublk, "--block")
		return storageapi.Ublk, nil
	case support.NoUblk != "":
		chosen(storageapi.FUSE, support.NoUblk)
		return storageapi.FUSE, nil
	}
	ratio, err := remembered(filepath.Join(files.Dir, recordFile), func() (float64, error) { return compare(ctx, files) })
	if err != nil {
		chosen(storageapi.FUSE, "the measurement failed: "+err.Error())
		return storageapi.FUSE, ctx.Err()
	}
	why := fmt.Sprintf("ublk takes %.2f of FUSE's time", ratio)
	if ratio > worthwhile {
		chosen(storageapi.FUSE, why)
		return storageapi.FUSE, nil
	}
	chosen(storageapi.Ublk, why)
	return storageapi.Auto, nil
}

// remembered returns the stored result of measure. It measures once for each kernel and release of Warren.
func remembered(path string, measure func() (float64, error)) (float64, error) {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only for a bad pointer
	now := key{Version: 1, Kernel: unix.ByteSliceToString(name.Release[:]) + " " + unix.ByteSliceToString(name.Version[:]), Warren: version.String()}
	var r record
	if jsonfile.Read(path, &r) == nil && r.key == now && r.Ratio > 0 {
		return r.Ratio, nil
	}
	ratio, err := measure()
	if err != nil {
		return 0, err
	}
	return ratio, jsonfile.Write(path, record{now, ratio}, 0o600)
}

// compare returns the geometric mean, over diskload's cases, of ublk's best time over FUSE's.
func compare(ctx context.Context, files slot.ServedFiles) (float64, error) {
	best := map[storageapi.Block]map[string]time.Duration{storageapi.FUSE: {}, storageapi.Ublk: {}}
	for range rounds {
		for block, least := range best {
			files.Block = block
			blank := storageapi.AttachRequest{Blank: true, DiskBytes: diskload.Areas * areaBytes}
			err := WithSlot(ctx, files, blank, func(_ storageapi.Slot, drive string) error {
				target := diskload.Target{Path: drive, AreaBytes: areaBytes, Threads: true}
				if err := target.WriteLayer(0, 1); err != nil {
					return err
				}
				times, err := target.Measure()
				for name, t := range times {
					least[name] = min(t, cmp.Or(least[name], t))
				}
				return err
			})
			if err != nil {
				return 0, err
			}
		}
	}
	var sum float64
	for name, t := range best[storageapi.Ublk] {
		sum += math.Log(float64(t) / float64(best[storageapi.FUSE][name]))
	}
	return math.Exp(sum / float64(len(best[storageapi.Ublk]))), nil
}

// Tidy removes the slots of a measurement that an earlier hostd did not finish.
func Tidy(ctx context.Context, files slot.ServedFiles, slots []storageapi.SlotStatus) (err error) {
	for _, s := range slots {
		if strings.HasPrefix(s.Name, scratchPrefix) {
			err = errors.Join(err, files.Remove(ctx, s.Name))
		}
	}
	return err
}

const scratchPrefix = "measure-"

// WithSlot calls f with a slot that has no VM, and with the path of its root drive.
func WithSlot(ctx context.Context, files slot.ServedFiles, req storageapi.AttachRequest, f func(s storageapi.Slot, drive string) error) (err error) {
	req.Name = scratchPrefix + strings.ToLower(rand.Text())
	defer func() { err = errors.Join(err, files.Remove(context.WithoutCancel(ctx), req.Name)) }()
	// The call must not be cancelled, or the server could create the slot after its removal.
	if err := files.Add(context.WithoutCancel(ctx), req.Name, 0); err != nil {
		return err
	}
	if err := files.Attach(ctx, req); err != nil {
		return err
	}
	return f(req.Slot, files.Path(req.Name)+"/"+storageapi.DriveFile(0))
}
