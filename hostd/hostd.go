// Package hostd runs a host's sandboxes on behalf of Warren's control plane. It needs Linux and
// root, and a storage server (`warren-hostd volumes`) on the same data directory.
package hostd

import (
	"context"
	"log/slog"

	"github.com/warren-vm/warren/hostd/internal/command"
	"github.com/warren-vm/warren/hostd/internal/daemon"
	"github.com/warren-vm/warren/hostd/internal/setup/platform"
)

// Config holds the main settings of warren-hostd, under the names of its flags. A zero field has
// the flag's default.
type Config struct {
	DataDir string
	// Server is the control plane's cluster address, as host:port.
	Server        string
	JoinTokenFile string
	Listen        string
	// VMM is "auto", "firecracker" or "qemu".
	VMM string
	// Store is a directory or s3://bucket/prefix. It is required.
	Store  string
	Logger *slog.Logger
}

// Run serves until ctx ends. It leaves the sandboxes running, and the next Run adopts them.
func Run(ctx context.Context, cfg Config) error {
	return daemon.Run(ctx, daemon.Config{
		Options: platform.Options{VMM: cfg.VMM},
		DataDir: cfg.DataDir, Server: cfg.Server, JoinTokenFile: cfg.JoinTokenFile, Listen: cfg.Listen,
		Store: cfg.Store, SpareSlots: daemon.DefaultSpareSlots, ResumeSlots: daemon.DefaultResumeSlots, Logger: cfg.Logger,
	})
}

// Main is the warren-hostd program. It returns the exit status.
func Main() int { return command.Main() }
