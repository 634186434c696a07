// Package command is warren-hostd's command line.
package command

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/warren-vm/warren/hostd/internal/daemon"
	"github.com/warren-vm/warren/hostd/internal/setup/assets"
	"github.com/warren-vm/warren/hostd/internal/setup/platform"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/flagenv"
	"github.com/warren-vm/warren/internal/version"
)

// Main runs the command that the process's arguments name, and returns the exit status.
func Main() int {
	root := newDaemonCommand()
	root.Version = version.String()
	root.SilenceUsage, root.SilenceErrors = true, true
	root.CompletionOptions.DisableDefaultCmd = true
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error { return flagenv.Apply(cmd.Flags()) }
	root.AddCommand(newStorageCommand(), newEgressCommand(), newSetupCommand(), newDoctorCommand())
	root.AddCommand(newFloorCommand(), newTinyGuestsCommand(), newLoadCommand(), newSequentialCommand(), newEgressTrialsCommand()) // for benchmarks

	ctx, stop := signalContext()
	defer stop()
	if err := root.ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "warren-hostd:", err)
		return 1
	}
	return 0
}

// signalContext ends on SIGINT or SIGTERM, and on SIGUSR1 with daemon.ErrStopVMs as the cause.
func signalContext() (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGUSR1)
	signal.Ignore(syscall.SIGPIPE) // a log that nobody reads must not cut a shutdown short
	go func() {
		select {
		case s := <-signals:
			if s == syscall.SIGUSR1 {
				cancel(daemon.ErrStopVMs)
			}
			cancel(nil)
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}

func newLogger() *slog.Logger { return slog.New(slog.NewTextHandler(os.Stderr, nil)) }

func dataDirFlag(f *pflag.FlagSet, dir *string) {
	f.StringVar(dir, "data-dir", daemon.DefaultDataDir, "directory for this host's state and cache")
}

func assetsFlag(f *pflag.FlagSet, dir *string) {
	f.StringVar(dir, "assets-dir", assets.DefaultDir, "directory of the guest kernel, the base image and Firecracker")
}

func blockFlag(f *pflag.FlagSet, block *storageapi.Block) {
	*block = storageapi.Auto
	f.Var(block, "block", "front end for drives: auto, fuse or ublk")
}

func platformFlags(f *pflag.FlagSet, o *platform.Options) {
	f.StringVar(&o.VMM, "vmm", "auto", "virtual machine monitor: auto, firecracker or qemu")
	f.StringVar(&o.Kernel, "kernel", "", "ELF guest kernel to use instead of the prepared one")
	assetsFlag(f, &o.AssetsDir)
}
