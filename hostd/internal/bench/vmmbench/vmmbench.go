// Package vmmbench runs the trials of `warren bench vmm`: real, jailed Firecracker with a tiny guest, through
// hostd's own slots, captures and storage server, and through nothing but its driver as the floor.
package vmmbench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/setup/assets"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/cgroup"
	"github.com/warren-vm/warren/hostd/internal/vm/network"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/firecracker"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/tinyguest"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
	"github.com/warren-vm/warren/internal/machine/kvm"
)

// Config holds the flags of `warren-hostd tiny-guests`.
type Config struct {
	DataDir, AssetsDir string
	Block              storageapi.Block
	Logger             *slog.Logger
}

// Run speaks the protocol of floorrpc.TinyTrial, until the end of its input.
func Run(ctx context.Context, cfg Config, requests io.Reader, replies io.Writer) (err error) {
	runtime.LockOSThread() // the storage server ends with the thread that starts it
	defer runtime.UnlockOSThread()
	state := kvm.Probe()
	if state.Kind == kvm.Absent {
		return fmt.Errorf("this benchmark needs KVM or PVM, but %s", state.Reason)
	}
	executable, jailer, err := assets.FindFirecracker(cfg.AssetsDir)
	if err != nil {
		return err
	}
	driver, err := firecracker.New(ctx, executable, jailer)
	if err != nil {
		return err
	}
	kernel, err := tinyguest.Install(cfg.DataDir)
	if err != nil {
		return err
	}
	cgroups, err := cgroup.Open(fmt.Sprint("warren-bench-", os.Getpid()))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cgroups.Remove()) }()
	links, err := network.Open(network.Config{Range: network.DefaultRange, Owner: cfg.DataDir, Logger: cfg.Logger})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, links.Teardown()) }()
	newMaker := func(name string) *slot.Maker {
		return &slot.Maker{Dir: filepath.Join(cfg.DataDir, name), Cgroups: cgroups, Network: links, Logger: cfg.Logger}
	}

	warren, err := openWarren(ctx, newMaker("host"), driver, kernel, cfg.Block)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, warren.close()) }()
	floor, err := openFloor(newMaker("floor"), *driver, kernel)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, floor.close()) }()

	var system unix.Sysinfo_t
	host := floorrpc.TinyHost{Class: driver.Class(), PVM: state.Kind == kvm.PVM}
	if unix.Sysinfo(&system) == nil {
		host.MemoryMiB = int(system.Totalram >> 20)
	}
	if why := driver.Traits().SlowCaptures; why != nil {
		host.SlowCaptures = why.Error()
	}
	return serve(ctx, json.NewDecoder(requests), json.NewEncoder(replies), host, map[bool]side{false: warren, true: floor})
}

func serve(ctx context.Context, requests *json.Decoder, replies *json.Encoder, host floorrpc.TinyHost, sides map[bool]side) error {
	templates := map[floorrpc.TinyTrial]*saved{}
	for reply := any(host); ; {
		var req floorrpc.TinyTrial
		if err := replies.Encode(reply); err != nil {
			return err
		}
		if err := requests.Decode(&req); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		t := newTrial(sides[req.Floor], req.TinyCase)
		if templates[req] == nil {
			template, err := t.makeTemplate(ctx)
			if err != nil {
				return fmt.Errorf("make the template: %w", err)
			}
			templates[req] = &template
		}
		if err := t.run(ctx, *templates[req]); err != nil {
			return err
		}
		reply = t.result
	}
}
