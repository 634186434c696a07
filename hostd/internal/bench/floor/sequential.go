package floor

import (
	"context"
	"encoding/json"
	"errors"
	"hash/crc32"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/block"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// sequentialRequestBytes is one page, which is what Firecracker often asks for.
const sequentialRequestBytes = 4096

// StoreDrive puts a file in the store as the drive of a new capture, which lasts until a collection.
func StoreDrive(ctx context.Context, files slot.ServedFiles, path string) (capture string, _ error) {
	capture = storageapi.NewScratchID()
	if _, err := storageapi.Import.Call(ctx, files.Client, storageapi.ImportRequest{Capture: capture, Path: path, Meta: json.RawMessage("{}")}); err != nil {
		return "", err
	}
	_, err := hostrpc.WaitDurable.Call(ctx, files.Client, hostrpc.CaptureRef{Capture: capture})
	return capture, err
}

// ReadDrive times a read of a capture's whole root drive, in small requests, one at a time.
func ReadDrive(ctx context.Context, files slot.ServedFiles, capture string) (read floorrpc.SequentialRead, _ error) {
	described, err := storageapi.Describe.Call(ctx, files.Client, hostrpc.CaptureRef{Capture: capture})
	if err != nil {
		return read, err
	}
	// O_DIRECT needs an aligned buffer.
	buffer, err := unix.Mmap(-1, 0, sequentialRequestBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return read, os.NewSyscallError("mmap", err)
	}
	err = block.WithSlot(ctx, files, storageapi.AttachRequest{Capture: capture, Copying: true}, func(_ storageapi.Slot, drive string) error {
		fd, err := unix.Open(drive, unix.O_RDONLY|unix.O_DIRECT|unix.O_CLOEXEC, 0)
		if err != nil {
			return &os.PathError{Op: "open", Path: drive, Err: err}
		}
		defer unix.Close(fd)
		began := time.Now()
		for read.Bytes < described.DiskBytes && ctx.Err() == nil {
			n, err := unix.Pread(fd, buffer, read.Bytes)
			if errors.Is(err, unix.EINTR) {
				continue
			} else if err != nil {
				return &os.PathError{Op: "read", Path: drive, Err: err}
			} else if n == 0 {
				break
			}
			read.Bytes, read.CRC = read.Bytes+int64(n), crc32.Update(read.CRC, crc32.IEEETable, buffer[:n])
		}
		read.Elapsed = time.Since(began)
		return ctx.Err()
	})
	return read, errors.Join(err, unix.Munmap(buffer))
}
