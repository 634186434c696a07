package command

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/hostd/internal/daemon"
	"github.com/warren-vm/warren/hostd/internal/storage"
	"github.com/warren-vm/warren/hostd/internal/vm/network"
	"github.com/warren-vm/warren/internal/flagenv"
	"github.com/warren-vm/warren/internal/monitor"
)

func newDaemonCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "warren-hostd",
		Short: "Run this host's sandboxes",
		Long: `Run this host's sandboxes. It needs root, and "warren-hostd volumes" on the same data directory.
Without usable KVM it starts only with --vmm qemu.

SIGTERM leaves the sandboxes running, and the next start adopts them.
SIGUSR1 ends them, and removes the network rules and cgroups.

Every flag has a variable: --data-dir is WARREN_DATA_DIR.`,
		Args: cobra.NoArgs,
	}
	config := daemonFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cfg, err := config()
		if err != nil {
			return err
		}
		return daemon.Run(cmd.Context(), cfg)
	}
	cmd.AddCommand(newPauseCommand())
	return cmd
}

// daemonFlags gives cmd hostd's flags. Even with an error, config returns the data directory.
func daemonFlags(cmd *cobra.Command) (config func() (daemon.Config, error)) {
	var (
		cfg                   daemon.Config
		cacheSize, sandboxNet string
		memoryLimit           string
		dns, allowPrivate     []string
		newLogger             func(io.Writer) (*slog.Logger, error)
	)
	f := cmd.Flags()
	imageFlags(cmd, &cfg.Images)
	dataDirFlag(f, &cfg.DataDir)
	platformFlags(f, &cfg.Options)
	blockFlag(f, &cfg.Block)
	f.StringVar(&cfg.Server, "server", daemon.DefaultServer, "cluster addresses of the control plane's nodes, separated by commas")
	f.StringVar(&cfg.JoinTokenFile, "join-token-file", "", "file with the token that admits this host, needed on its first start")
	f.StringVar(&cfg.Listen, "listen", daemon.DefaultListen, "address on which to serve the control plane")
	f.StringVar(&cfg.Advertise, "advertise", "", "host:port at which the control plane reaches this host, if not --listen")
	f.StringVar(&cfg.MetricsListen, "metrics-listen", "", "address of /metrics, /livez and /readyz, which ask for no certificate (default none)")
	newLogger = monitor.LogFlags(f)
	f.StringVar(&cfg.Store, "store", "", "a directory that all hosts share, or s3://bucket/prefix")
	f.StringVar(&cacheSize, "cache-size", humanize.IBytes(daemon.DefaultCacheBytes), "most disk space for data that is also in the store")
	f.StringVar(&cfg.PersistentDir, "persistent-dir", "", `directory for the indexes and cached data of the persistent volumes that this host serves (default "trees" in --data-dir)`)
	f.StringVar(&cfg.CgroupParent, "cgroup-parent", "", `cgroup that holds the sandboxes' cgroups (default "warren")`)
	f.StringVar(&sandboxNet, "sandbox-net", network.DefaultRange.String(), "unused IPv4 range for the links to sandboxes")
	f.StringSliceVar(&dns, "dns", nil, "resolvers for guests, as IP or IP:port (default: the host's)")
	f.StringSliceVar(&allowPrivate, "allow-private", nil, "private ranges that guests may reach")
	f.StringToStringVar((*map[string]string)(&cfg.Labels), "labels", nil, "labels by which pools choose this host, as name=value,name=value")
	f.IntVar(&cfg.SpareSlots, "spare-slots", daemon.DefaultSpareSlots, "empty slots to keep ready; -1 follows the machine and demand")
	f.IntVar(&cfg.ResumeSlots, "resume-slots", daemon.DefaultResumeSlots, "paused sandboxes for which a slot is kept ready, each for two minutes; -1 follows the machine")
	f.IntVar(&cfg.MaxSandboxes, "max-sandboxes", daemon.DefaultMaxSandboxes, "most sandboxes to run at once")
	f.StringVar(&memoryLimit, "memory-limit", "", "most memory for sandboxes to use together (default: their cgroup's limit, or the machine's memory)")
	f.Float64Var(&cfg.Overcommit, "overcommit", daemon.DefaultOvercommit, "most memory that sandboxes may be configured with, as a multiple of the memory limit")
	return func() (_ daemon.Config, err error) {
		if cfg.CacheBytes, err = parseSize(cacheSize); err != nil {
			return cfg, fmt.Errorf("--cache-size: %w", err)
		}
		if memoryLimit != "" {
			if cfg.MemoryBytes, err = parseSize(memoryLimit); err != nil {
				return cfg, fmt.Errorf("--memory-limit: %w", err)
			}
		}
		if cfg.SandboxNet, err = netip.ParsePrefix(sandboxNet); err != nil {
			return cfg, fmt.Errorf("--sandbox-net: %w", err)
		}
		if cfg.DNS, err = parseAll(dns, parseResolver); err != nil {
			return cfg, fmt.Errorf("--dns: %w", err)
		}
		if cfg.AllowPrivate, err = parseAll(allowPrivate, netip.ParsePrefix); err != nil {
			return cfg, fmt.Errorf("--allow-private: %w", err)
		}
		cfg.Logger, err = newLogger(os.Stderr)
		return cfg, err
	}
}

func newStorageCommand() *cobra.Command {
	var cfg storage.Config
	var newLogger func(io.Writer) (*slog.Logger, error)
	cmd := &cobra.Command{
		Use:   "volumes",
		Short: "Serve sandboxes' disks and memory",
		Long: `Serve sandboxes' disks and memory. hostd tells it which store to use; the AWS_* variables
for an S3 store belong in this process's environment.

Stopping it ends the host's running sandboxes, so run "warren-hostd pause" first.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if cfg.Logger, err = newLogger(os.Stderr); err != nil {
				return err
			}
			return storage.Run(cmd.Context(), cfg)
		},
	}
	dataDirFlag(cmd.Flags(), &cfg.DataDir)
	blockFlag(cmd.Flags(), &cfg.Block)
	newLogger = monitor.LogFlags(cmd.Flags())
	cmd.Flags().DurationVar(&cfg.OutageLimit, "store-outage-limit", time.Minute, "how long a read waits for the store before its sandbox is ended")
	return cmd
}

func parseSize(s string) (int64, error) {
	n, err := humanize.ParseBytes(s)
	if err != nil || n == 0 || n > math.MaxInt64 {
		return 0, fmt.Errorf("%q is not a size such as 512MiB or 20GiB", s)
	}
	return int64(n), nil
}

func parseResolver(s string) (netip.AddrPort, error) {
	if addr, err := netip.ParseAddr(s); err == nil {
		return netip.AddrPortFrom(addr, 53), nil
	}
	resolver, err := netip.ParseAddrPort(s)
	if err != nil {
		return resolver, fmt.Errorf("%q is neither an IP address nor IP:port", s)
	}
	return resolver, nil
}

func parseAll[T any](texts []string, parse func(string) (T, error)) ([]T, error) {
	var all []T
	for _, text := range texts {
		v, err := parse(strings.TrimSpace(text))
		if err != nil {
			return nil, err
		}
		all = append(all, v)
	}
	return all, nil
}

func newPauseCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "pause",
		Short: "Pause this host's sandboxes, before its storage server stops",
		Long: `Pause this host's sandboxes, and wait for their uploads. The host then starts none until its
storage server has restarted, or a minute has passed. The unit warren-volumes runs this when it stops.

While hostd runs, only --data-dir matters. Otherwise this command does hostd's part, and needs its flags.`,
		Args: cobra.NoArgs,
		// RunE reads the environment itself, so that a mistake in a variable that it does not need cannot prevent the
		// pause.
		PersistentPreRun: func(*cobra.Command, []string) {},
	}
	config := daemonFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		badVariables := flagenv.Apply(cmd.Flags())
		cfg, badFlag := config()
		return daemon.Pause(cmd.Context(), cfg, errors.Join(badVariables, badFlag))
	}
	return cmd
}
