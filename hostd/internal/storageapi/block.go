package storageapi

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Block is a front end for drives. It is also the value of the flag --block.
type Block string

// The front ends.
const (
	// Auto is ublk where that is available, and otherwise FUSE. As a flag, it also needs ublk to measure faster.
	Auto Block = "auto"
	// FUSE makes a drive a regular file.
	FUSE Block = "fuse"
	// Ublk makes a drive a block device, unless it is a spare one.
	Ublk Block = "ublk"
)

// Set implements pflag.Value.
func (b *Block) Set(text string) error {
	if *b = Block(text); *b != Auto && *b != FUSE && *b != Ublk {
		return errors.New("it must be auto, fuse or ublk")
	}
	return nil
}

func (b *Block) String() string { return string(*b) }

// Type implements pflag.Value.
func (*Block) Type() string { return "string" }

// DescribeBlock says which front ends the server has.
const DescribeBlock rpc.Method[rpc.Empty, BlockSupport] = "/volumes/v1/describe-block"

// BlockSupport is the reply of DescribeBlock.
type BlockSupport struct {
	// Block is the server's own flag.
	Block Block `json:"block"`
	// NoUblk is why the server cannot serve ublk, if it cannot.
	NoUblk string `json:"no_ublk,omitempty"`
}

// Flush hands the server what the host's page cache holds for BeginCaptureReply.Devices, in a slot's
// directory. It comes after the last write and before Seal. The server cannot do it, because a
// process that waits for its own device can never be killed.
func Flush(dir string, devices []int) error {
	for _, drive := range devices {
		f, err := os.Open(filepath.Join(dir, DriveFile(drive)))
		if err == nil {
			err = errors.Join(f.Sync(), f.Close())
		}
		if err != nil {
			return fmt.Errorf("flush drive %d: %w", drive, err)
		}
	}
	return nil
}
