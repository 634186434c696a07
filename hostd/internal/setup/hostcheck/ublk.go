package hostcheck

import (
	"github.com/warren-vm/warren/hostd/internal/storage/ublk"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
)

// Block checks the front end for drives that --block names. Only --block ublk fails without ublk.
func Block(flag storageapi.Block) Result {
	if flag == storageapi.FUSE {
		return Result{"block", OK, "drives are served over FUSE", ""}
	}
	switch err := ublk.Check(); {
	case err == nil && flag == storageapi.Ublk:
		return Result{"block", OK, "drives are served over ublk", ""}
	case err == nil:
		return Result{"block", OK, "drives are served over ublk if it measures better than FUSE", ""}
	case flag == storageapi.Ublk:
		return Result{"block", Fail, err.Error(), "sudo modprobe ublk_drv, or use --block auto"}
	default:
		return Result{"block", OK, "drives are served over FUSE; " + err.Error(), ""}
	}
}
