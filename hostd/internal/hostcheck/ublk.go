package hostcheck

import (
	"github.com/warren-vm/warren/hostd/internal/ublk"
	"github.com/warren-vm/warren/hostd/internal/volumeapi"
)

// Block checks the front end for drives that --block names. Only ublk itself needs ublk.
func Block(flag volumeapi.Block) Result {
	if flag == volumeapi.FUSE {
		return Result{"block", OK, "drives are served over FUSE", ""}
	}
	switch err := ublk.Check(); {
	case err == nil && flag == volumeapi.Ublk:
		return Result{"block", OK, "drives are served over ublk", ""}
	case err == nil:
		return Result{"block", OK, "drives are served over ublk if it measures better than FUSE", ""}
	case flag == volumeapi.Ublk:
		return Result{"block", Fail, err.Error(), "sudo modprobe ublk_drv, or use --block auto"}
	default:
		return Result{"block", OK, "drives are served over FUSE; " + err.Error(), ""}
	}
}
