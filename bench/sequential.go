package bench

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/warren-vm/warren/cli/dev"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
)

const sequentialBytes = 256 << 20

// storedDrive is a drive of incompressible data in the store.
type storedDrive struct {
	capture string
	bytes   int64
	crc     uint32
}

func (b coldBench) storeDrive(ctx context.Context) (storedDrive, error) {
	d := storedDrive{bytes: int64(b.size(4<<20, sequentialBytes))}
	f, err := os.Create(filepath.Join(b.dataDir, "sequential.img"))
	if err != nil {
		return d, err
	}
	defer os.Remove(f.Name())
	sum := crc32.NewIEEE()
	_, err = io.CopyN(io.MultiWriter(f, sum), rand.NewChaCha8([32]byte{}), d.bytes)
	if err := errors.Join(err, f.Close()); err != nil {
		return d, err
	}
	d.crc = sum.Sum32()
	b.objects.hiding.Store(true) // the control plane does not know the capture
	defer b.objects.hiding.Store(false)
	err = b.runSequential(ctx, &d.capture, "store", f.Name())
	return d, err
}

// timeSequential returns the MiB per second at which the host reads a drive that is only in the store.
func (b coldBench) timeSequential(ctx context.Context, d storedDrive) (float64, error) {
	b.settle(ctx)
	b.objects.delay.Store(int64(coldDelay))
	defer b.objects.delay.Store(0)
	before := b.objects.sentBytes.Load()
	var read floorrpc.SequentialRead
	if err := b.runSequential(ctx, &read, "read", d.capture); err != nil {
		return 0, err
	}
	if read.Bytes != d.bytes || read.CRC != d.crc {
		return 0, fmt.Errorf("a drive of %d bytes with CRC %08x was read as %d bytes with CRC %08x", d.bytes, d.crc, read.Bytes, read.CRC)
	}
	if sent := b.objects.sentBytes.Load() - before; sent < d.bytes {
		return 0, fmt.Errorf("the store sent only %d of the drive's %d bytes, so the read was not cold", sent, d.bytes)
	}
	return float64(d.bytes) / (1 << 20) / read.Elapsed.Seconds(), nil
}

// runSequential runs `warren-hostd sequential`, and decodes what it prints.
func (b coldBench) runSequential(ctx context.Context, result any, action, argument string) error {
	hostd, err := dev.FindHostd()
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, hostd, "sequential", action, argument,
		"--data-dir", dev.HostDir(b.dataDir), "--block", cmp.Or(b.HostFlags["block"], "auto"))
	var stderr tail
	cmd.SysProcAttr, cmd.Stderr = dev.ChildAttr(syscall.SIGTERM), &stderr
	out, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("%s the drive: %w: %s", action, err, stderr.String())
	}
	return json.Unmarshal(out, result)
}
