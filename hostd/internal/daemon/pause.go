package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"math"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/warren-vm/warren/hostd/internal/build"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/unixsocket"
)

// pauseMethod is served on a socket in the data directory, which only root can use.
const pauseMethod rpc.Method[rpc.Empty, rpc.Empty] = "/hostd/v1/pause"

const socketName = "hostd.sock"

const (
	// stopWait is how long after a pause the host refuses starts, if the storage server does not stop.
	stopWait = time.Minute
	// uploadStall is how long a pause waits for a store that takes nothing.
	uploadStall = 30 * time.Second
	// recordStall is how long it waits for a control plane that records nothing.
	recordStall = 5 * time.Second
	// hostdWait is how long Pause waits for a hostd that is starting or stopping.
	hostdWait = time.Minute
	pausePoll = 100 * time.Millisecond
)

// Pause prepares the host for a stop of its storage server: it has hostd pause the running sandboxes, and waits for their
// uploads. If no hostd runs, Pause runs one until that is done. Only that case needs more of cfg than DataDir, and so only
// that case fails with a non-nil cfgErr.
func Pause(ctx context.Context, cfg Config, cfgErr error) error {
	status, err := storageapi.Watch.Call(ctx, storageapi.NewClient(cfg.DataDir), storageapi.WatchRequest{})
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("pausing a host's sandboxes needs root: %w", err)
	case err != nil:
		// No sandbox runs without a storage server that a hostd has configured.
		cmp.Or(cfg.Logger, slog.Default()).Info("nothing to pause, since no storage server is at work", "dir", cfg.DataDir, "error", err)
		return ctx.Err()
	}
	hostd := rpc.Client{HTTP: &http.Client{Transport: unixsocket.Transport(filepath.Join(cfg.DataDir, socketName))}, Base: "http://hostd"}
	cfg.pauseAndExit, cfg.SpareSlots = true, 0
	for waited := time.Duration(0); waited < hostdWait; waited += pausePoll {
		if _, err = pauseMethod.Call(ctx, hostd, rpc.Empty{}); err == nil || errors.As(err, new(*rpc.Error)) {
			return err
		}
		if len(status.Slots) == 0 {
			return nil
		}
		if cfgErr != nil {
			return fmt.Errorf("hostd does not answer, and its settings are wrong: %w", cfgErr)
		}
		if err := Run(ctx, cfg); !errors.Is(err, errDataDirInUse) {
			return errors.Join(err, ctx.Err())
		}
		if !await.Sleep(ctx, pausePoll) {
			return context.Cause(ctx)
		}
	}
	return fmt.Errorf("the hostd of %s does not answer; restart it and try again: %w", cfg.DataDir, err)
}

// listenForPause opens the socket. The caller holds the data directory's lock. Connections wait until servePause runs.
func listenForPause(dataDir string) (*net.UnixListener, error) {
	path := filepath.Join(dataDir, socketName)
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return unixsocket.Listen(path)
}

// servePause serves until ctx ends. A caller then sees a broken connection, and pauses what is left.
func (d *daemon) servePause(ctx context.Context, ln net.Listener) {
	mux := http.NewServeMux()
	pauseMethod.Handle(mux, func(ctx context.Context, _ rpc.Empty) (rpc.Empty, error) { return rpc.Empty{}, d.pause(ctx) })
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 30 * time.Second}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(ln); !errors.Is(err, http.ErrServerClosed) {
		d.cfg.Logger.Error("cannot serve `warren-hostd pause`", "error", err)
	}
}

// pause pauses every sandbox. Starts stay refused until the storage server has stopped, or for stopWait.
func (d *daemon) pause(ctx context.Context) error {
	d.pausing.Lock()
	defer d.pausing.Unlock()
	d.cfg.Logger.Info("pausing every sandbox, since the storage server is about to stop")
	d.sandboxes.RefuseStartsFor(math.MaxInt64)
	defer d.sandboxes.RefuseStartsFor(stopWait)
	return errors.Join(d.sandboxes.PauseAll(ctx), d.awaitHandover(ctx))
}

// awaitHandover waits until the store has the host's captures and the control plane has recorded
// that, for as long as either makes progress. Other hosts can then resume the sandboxes, even if
// this one never returns. What is left stays on this host's disk, so giving up is no error.
func (d *daemon) awaitHandover(ctx context.Context) error {
	type progress struct {
		vms, captures, uploading int
		uploadedBytes            int64
	}
	var last progress
	for changedAt := time.Now(); ; {
		status, err := storageapi.Watch.Call(ctx, d.storage.client, storageapi.WatchRequest{})
		if err != nil {
			return fmt.Errorf("wait for the uploads: %w", err)
		}
		now := progress{vms: len(d.sandboxes.Statuses()), uploadedBytes: status.Stats.UploadedBytes}
		for _, c := range status.Captures {
			if build.Private(c.ID) {
				continue
			}
			if now.captures++; !c.Durable {
				now.uploading++
			}
		}
		switch stalled := time.Since(changedAt); {
		case now.vms == 0 && now.captures == 0:
			return nil
		case now != last:
			last, changedAt = now, time.Now()
		case now.uploading > 0 && stalled > uploadStall:
			d.cfg.Logger.Warn("the store takes nothing, so some captures are only on this host", "captures", now.uploading)
			return nil
		case now.uploading == 0 && stalled > recordStall:
			d.cfg.Logger.Warn("the control plane has not recorded every pause yet", "sandboxes", now.vms, "captures", now.captures)
			return nil
		}
		if !await.Sleep(ctx, pausePoll) {
			return context.Cause(ctx)
		}
	}
}
