package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/warren-vm/warren/cli/dev"
	"github.com/warren-vm/warren/internal/flagenv"
)

// local makes a command that works on this machine. Each of its own flags has a variable.
func local(name, short string, run func(*cobra.Command) error) *cobra.Command {
	return &cobra.Command{
		Use:   name,
		Short: short,
		Long:  short + ".\n\nEach flag --foo-bar defaults to the variable WARREN_FOO_BAR.",
		Args:  arguments(name),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := flagenv.Apply(cmd.LocalFlags()); err != nil {
				return err
			}
			return run(cmd)
		},
	}
}

// viaHostd makes a command that warren-hostd carries out, in place of this process.
func viaHostd(name, short string) *cobra.Command {
	return &cobra.Command{
		Use:                name,
		Short:              short,
		DisableFlagParsing: true,
		RunE: func(_ *cobra.Command, args []string) error {
			hostd, err := dev.FindHostd()
			if err != nil {
				return err
			}
			err = syscall.Exec(hostd, append([]string{hostd, name}, args...), os.Environ())
			return fmt.Errorf("run %s: %w", hostd, err)
		},
	}
}

// hostFlagUsage describes the flags that are handed to hostd, which has their defaults and checks them.
var hostFlagUsage = map[string]string{
	"vmm":             "the `VMM`: auto, firecracker or qemu (default auto, which is qemu without KVM)",
	"kernel":          "a guest kernel's `path`, in place of the one from setup",
	"assets-dir":      "the `directory` that setup filled (default /var/cache/warren)",
	"block":           "the front `end` for drives: auto, fuse or ublk (default auto)",
	"cache-size":      "the `size` of the local cache (default 20GiB)",
	"memory-limit":    "the `size` of the memory that sandboxes may use together (default: all that is available)",
	"overcommit":      "the `multiple` of that memory which sandboxes may be configured with (default 16)",
	"cgroup-parent":   "the `cgroup` under which VMs run",
	"sandbox-net":     "the `CIDR` range that links sandboxes to the host",
	"dns":             "the guests' DNS `servers`, as IP[:port],...",
	"registry-mirror": "`mirrors` to ask first, as REGISTRY=URL,...",
	"allow-registry":  "`registries` at private addresses that may be pulled from, as NAME[:PORT], IP[:PORT] or CIDR,... (loopback always may)",
	"registry-helper": "`grants` of this machine's Docker credential helpers, as TEAM@REGISTRY=PROGRAM,...",
	"max-layer-size":  "the `size` of an image's largest layer, unpacked (default 64GiB)",
	"max-layer-files": "the `number` of files in an image's largest layer (default 2000000)",
	"allow-private":   "private `CIDR` ranges that guests may reach, separated by commas",
}

// hostFlags defines the named flags, and returns a function that gives those that were set.
func hostFlags(flags *pflag.FlagSet, names ...string) func() map[string]string {
	for _, name := range names {
		flags.String(name, "", hostFlagUsage[name])
	}
	return func() map[string]string {
		set := map[string]string{}
		for _, name := range names {
			if f := flags.Lookup(name); f.Changed {
				set[name] = f.Value.String()
			}
		}
		return set
	}
}

func devCommand(a *app) *cobra.Command {
	cfg := dev.Config{Log: a.stderr}
	var given func() map[string]string
	cmd := local("dev", "Run a whole Warren on this machine", func(cmd *cobra.Command) error {
		cfg.HostFlags = given()
		return a.runDev(cmd.Context(), cfg)
	})
	cmd.Args = cobra.MatchAll(cmd.Args, refuseZeroFlags)
	flags := cmd.Flags()
	flags.StringVar(&cfg.DataDir, "data-dir", dev.DefaultDataDir, "the `directory` of all state")
	flags.StringVar(&cfg.Listen, "listen", defaultListen, "the `address` of the API and the gateway")
	flags.IntVar(&cfg.Nodes, "nodes", 0, "the `number` of control-plane nodes (default 1, or as many as before)")
	flags.IntVar(&cfg.Hosts, "hosts", 0, "the `number` of hosts (default 1, or as many as before)")
	flags.StringVar(&cfg.Store, "store", "", "a directory or an s3://bucket/prefix `URL` (default store/ in the data directory)")
	flags.IntVar(&cfg.ImageMemoryMB, "image-memory-mb", 0, imageMemoryUsage+" (default 4096)")
	given = hostFlags(flags, "vmm", "kernel", "assets-dir", "block", "cache-size", "cgroup-parent", "sandbox-net", "dns", "allow-private",
		"registry-mirror", "allow-registry", "registry-helper", "max-layer-size", "max-layer-files", "memory-limit", "overcommit")
	return cmd
}

// interruptible returns a context that ends when the user asks the program to stop. Until stop is
// called, neither further signals nor a closed pipe can cut the clean-up short.
func interruptible(ctx context.Context) (_ context.Context, stop func()) {
	pipe := make(chan os.Signal, 1)
	signal.Notify(pipe, syscall.SIGPIPE)
	signals := []os.Signal{syscall.SIGINT, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, cancel := signal.NotifyContext(ctx, signals...)
	return ctx, func() { cancel(); signal.Stop(pipe) }
}

func (a *app) runDev(parent context.Context, cfg dev.Config) error {
	ctx, stop := interruptible(parent)
	defer stop()
	cluster, err := dev.Start(ctx, cfg)
	if err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	if err := cluster.WaitReady(ctx); err == nil {
		env := "warren env"
		if cfg.DataDir != dev.DefaultDataDir {
			env += " --data-dir " + shellQuote(cfg.DataDir)
		}
		_, _ = fmt.Fprintf(a.stdout, "Warren is ready at %s. To use it: eval \"$(sudo %s)\"\n", cluster.Access.Endpoint, env)
		_, _ = fmt.Fprintf(a.stdout, "The console is at %s/console. Sign in with the WARREN_API_KEY that `sudo %s` prints.\n", cluster.Access.Endpoint, env)
		<-ctx.Done()
	} else if ctx.Err() == nil {
		return errors.Join(err, cluster.Close())
	}

	pausing, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Minute)
	defer cancel()
	return errors.Join(cluster.PauseAll(pausing), cluster.Close())
}

func envCommand(a *app) *cobra.Command {
	var dir string
	cmd := local("env", "Print the variables that point clients and E2B's SDKs at a local Warren", func(*cobra.Command) error {
		access, err := dev.ReadAccess(dir)
		switch {
		case errors.Is(err, os.ErrNotExist):
			return fmt.Errorf("no Warren has started in %s\nStart `sudo warren dev`, or name its directory with --data-dir", dir)
		case errors.Is(err, os.ErrPermission):
			return fmt.Errorf("%w\nThe key is private to root. Run: eval \"$(sudo warren env)\"", err)
		case err != nil:
			return err
		}
		endpoint := access.Endpoint.String()
		// Names under localhost never leave the machine, so no fallback of an SDK reaches E2B's service.
		domain := net.JoinHostPort("localhost", cmp.Or(access.Endpoint.Port(), "80"))
		vars := map[string]string{}
		var lines []string
		for _, v := range [][2]string{
			{"WARREN_ENDPOINT", access.Endpoints}, {"WARREN_API_KEY", access.APIKey},
			{"E2B_API_URL", endpoint}, {"E2B_SANDBOX_URL", endpoint}, {"E2B_VOLUME_API_URL", endpoint},
			{"E2B_API_KEY", access.APIKey}, {"E2B_DOMAIN", domain},
		} {
			vars[v[0]] = v[1]
			lines = append(lines, "export "+v[0]+"="+shellQuote(v[1]))
		}
		return a.result(vars, lines...)
	})
	cmd.Flags().StringVar(&dir, "data-dir", dev.DefaultDataDir, "the data `directory` of warren dev or warren server")
	return cmd
}

// shellQuote makes s one word for a POSIX shell. It adds quotes only where they are needed.
func shellQuote(s string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.,:/@%+"
	if s != "" && strings.Trim(s, plain) == "" {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}
