// Package floor serves floorrpc: it drives bare VMMs on plain files, for benchmarks to compare
// Warren with.
package floor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/setup/platform"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/cgroup"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/hostd/internal/vm/network"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/firecracker"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/qemu"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Config holds the flags of `warren-hostd floor`.
type Config struct {
	platform.Options
	DataDir, Capture, Socket, CgroupParent string
	// Ready gets a line once the socket listens.
	Ready  io.Writer
	Logger *slog.Logger
}

type floor struct {
	maker *slot.Maker
	files *copiedFiles
	meta  microvm.Meta

	capture, snapshot string // directories of files
	kept              []string
	guests            []*guest
}

// Run serves until ctx ends.
func Run(ctx context.Context, cfg Config) (err error) {
	p, err := platform.Load(ctx, cfg.Options)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp(cfg.DataDir, "floor-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if d, ok := p.Driver.(*qemu.Driver); ok {
		d.SaveUnchanged = true
	} else {
		p.Driver.(*firecracker.Driver).Method = firecracker.Diff
		if err := Dir(dir).MountTmpfs(); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, unix.Unmount(dir, unix.MNT_DETACH)) }()
	}

	f := &floor{files: newCopiedFiles(dir, !p.Driver.Traits().LenientMemory), capture: "capture"}
	if err := f.export(ctx, cfg); err != nil {
		return fmt.Errorf("copy capture %s: %w", cfg.Capture, err)
	}
	f.maker = &slot.Maker{Dir: dir, Driver: p.Driver, Files: f.files, Logger: cfg.Logger}
	if f.maker.Cgroups, err = cgroup.Open(cfg.CgroupParent); err != nil {
		return err
	}
	f.maker.Network, err = network.Open(network.Config{Range: network.DefaultRange, Owner: dir, Logger: cfg.Logger})
	if err != nil {
		return err
	}
	defer func() {
		f.reset()
		err = errors.Join(err, f.maker.Network.Teardown())
	}()
	return f.serve(ctx, cfg)
}

// export copies the capture out of the host's storage server.
func (f *floor) export(ctx context.Context, cfg Config) (err error) {
	served := slot.ServedFiles{Dir: cfg.DataDir, Client: storageapi.NewClient(cfg.DataDir)}
	source, err := microvm.Describe(ctx, served.Client, cfg.Capture)
	if err != nil {
		return err
	}
	f.meta = source.Meta
	name := fmt.Sprintf("floor-%d", time.Now().UnixNano())
	if err := served.Add(ctx, name, slot.FirstUID-1); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, served.Remove(context.WithoutCancel(ctx), name)) }()
	if err := served.Attach(ctx, storageapi.AttachRequest{Slot: storageapi.Slot{Name: name}, Capture: cfg.Capture, Copying: true}); err != nil {
		return err
	}
	if err := os.Mkdir(f.files.Path(f.capture), 0o700); err != nil {
		return err
	}
	for _, file := range inputs() {
		if err := copyWithoutZeros(filepath.Join(served.Path(name), file), filepath.Join(f.files.Path(f.capture), file)); err != nil {
			return err
		}
	}
	return nil
}

func (f *floor) serve(ctx context.Context, cfg Config) error {
	mux := http.NewServeMux()
	floorrpc.Info.Handle(mux, func(context.Context, rpc.Empty) (hostrpc.Class, error) { return f.maker.Driver.Class(), nil })
	floorrpc.Launch.Handle(mux, f.launch)
	floorrpc.Restore.Handle(mux, f.restore)
	floorrpc.Run.Handle(mux, f.run)
	floorrpc.Output.Handle(mux, f.output)
	timer := &storageTimer{served: slot.ServedFiles{Dir: cfg.DataDir, Client: storageapi.NewClient(cfg.DataDir)}, base: cfg.Capture}
	floorrpc.TimeDrives.Handle(mux, timer.time)
	floorrpc.Snapshot.Handle(mux, f.takeSnapshot)
	floorrpc.Keep.Handle(mux, f.keep)
	floorrpc.Send.Handle(mux, f.send)
	floorrpc.Reset.Handle(mux, func(context.Context, rpc.Empty) (rpc.Empty, error) {
		f.reset()
		return rpc.Empty{}, nil
	})
	listener, err := net.Listen("unix", cfg.Socket)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: mux, ReadHeaderTimeout: time.Minute, BaseContext: func(net.Listener) context.Context { return ctx }}
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()
	fmt.Fprintln(cfg.Ready, "listening")
	select {
	case err := <-served:
		return err
	case <-ctx.Done():
		return server.Shutdown(context.WithoutCancel(ctx))
	}
}
