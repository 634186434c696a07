package hostcheck

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storage/ublk"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const storeTimeout = 30 * time.Second

// Store asks the storage server that runs in the data directory whether its store is the cluster's.
func Store(ctx context.Context, dataDir string) Result {
	const name = "store"
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	client := storageapi.NewClient(dataDir)
	defer client.HTTP.CloseIdleConnections()
	status, err := storageapi.DescribeStore.Call(ctx, client, rpc.Empty{})
	switch why := status.Mismatch(status.Told); {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ECONNREFUSED), errors.Is(err, rpc.NotFound):
		return Result{name, OK, "none is in use in " + dataDir, ""}
	case errors.As(err, new(*rpc.Error)):
		return Result{name, Fail, err.Error(), "check hostd's --store, and the storage server's AWS_* variables"}
	case err != nil:
		return Result{name, Warn, "the storage server cannot be asked: " + err.Error(), "use sudo, and give the --data-dir that hostd has"}
	case why != "":
		return Result{name, Fail, why, "mount the cluster's store, or give it to hostd as --store and restart the storage server; `warren host list` may say more"}
	case status.Told.ID == "":
		return Result{name, Warn, "the cluster has not adopted " + status.Location + " or any other store", "see `warren host list`"}
	case status.Full:
		return Result{name, Warn, status.Location + " is full or nearly so, and collection keeps nothing for a grace period", "make room there"}
	}
	return Result{name, OK, status.Location + " is the cluster's", ""}
}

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
