package cli

import (
	"errors"
	"io"
	"log/slog"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/internal/monitor"
	"github.com/warren-vm/warren/internal/pki"
)

const (
	defaultServerDir = "/var/lib/warren-server"
	imageMemoryUsage = "the memory, in `MiB`, of a sandbox that is started from an image's name and asks for none"
)

func serverCommand(a *app) *cobra.Command {
	var cfg controlplane.Config
	var newLogger func(io.Writer) (*slog.Logger, error)
	cmd := local("server", "Run the control plane", func(cmd *cobra.Command) (err error) {
		if cfg.Logger, err = newLogger(a.stderr); err != nil {
			return err
		}
		if cfg.MaxRequests < 2 {
			return errors.New("--max-requests must be 2 or more")
		}
		if cfg.TrustTags <= 0 || cfg.KeepImages <= 0 || cfg.MaxImages <= 0 {
			return errors.New("--trust-tags, --keep-images and --max-images must be positive")
		}
		if cfg.ImageMemoryMB < 128 || cfg.ImageMemoryMB > 1<<20 {
			return errors.New("--image-memory-mb must be from 128 to 1048576")
		}
		if cfg.KeepRecords < time.Minute || cfg.MaxRecordsMB < 16 || cfg.MaxRecordsMB > 1<<24 {
			return errors.New("--keep-records must be at least 1m, and --max-records-mb from 16 to 16777216")
		}
		if cfg.CollectGrace <= 0 {
			return errors.New("--collect-grace must be positive")
		}
		if cfg.CertLifetime < time.Minute {
			return errors.New("--cert-lifetime must be a minute or more")
		}
		for i, address := range cfg.Join {
			cfg.Join[i] = strings.TrimSpace(address)
		}
		if cfg.HostLease < 5*time.Second || cfg.HostLostAfter < 2*cfg.HostLease {
			return errors.New("--host-lease must be at least 5s, and --host-lost-after at least twice that lease")
		}
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
		defer stop()
		defer paceGC()()
		return controlplane.Run(ctx, cfg)
	})
	flags := cmd.Flags()
	flags.StringVar(&cfg.DataDir, "data-dir", defaultServerDir, "the `directory` of the Raft log, admin.key and join.token")
	flags.StringVar(&cfg.Listen, "listen", defaultListen, "the `address` of the API and the gateway")
	flags.StringVar(&cfg.ClusterListen, "cluster-listen", "127.0.0.1:8001", "the `address` that hosts and other nodes connect to")
	flags.StringVar(&cfg.ClusterAdvertise, "cluster-advertise", "", "the `address` at which they reach this node, if not --cluster-listen")
	flags.StringSliceVar(&cfg.Join, "join", nil, "cluster `addresses` of other nodes; without them a new node founds a cluster")
	flags.StringVar(&cfg.JoinTokenFile, "join-token-file", "", "the `file` with a token for nodes, needed on the first start with --join")
	flags.DurationVar(&cfg.CertLifetime, "cert-lifetime", pki.DefaultLifetime, "how long the certificates of nodes and hosts are valid")
	flags.StringVar(&cfg.MetricsListen, "metrics-listen", "", "the `address` of /metrics, /livez and /readyz, which ask for no key (default none)")
	flags.IntVar(&cfg.MaxRequests, "max-requests", 8192, "the `number` of reads, of deletes and of other changes that may be in progress")
	newLogger = monitor.LogFlags(flags)
	flags.StringVar(&cfg.TLSCertFile, "tls-cert", "", "a PEM `file` with the API's certificate chain")
	flags.StringVar(&cfg.TLSKeyFile, "tls-key", "", "a PEM `file` with the certificate's key")
	flags.StringVar(&cfg.Domain, "domain", "", "the `domain` under which PORT-SANDBOX names reach the gateway")
	flags.DurationVar(&cfg.TrustTags, "trust-tags", 5*time.Minute, "how long a create uses what an image's tag last resolved to")
	flags.DurationVar(&cfg.KeepImages, "keep-images", 7*24*time.Hour, "how long an unused image, or an unused size of an image or a template, is kept")
	flags.IntVar(&cfg.MaxImages, "max-images", 2_000_000, "the `number` of images past which the least recently used are evicted")
	flags.IntVar(&cfg.ImageMemoryMB, "image-memory-mb", 4096, imageMemoryUsage)
	flags.DurationVar(&cfg.KeepRecords, "keep-records", 7*24*time.Hour, "how long a sandbox's record outlives it")
	flags.IntVar(&cfg.MaxRecordsMB, "max-records-mb", 16384, "the most `MiB` of this node's disk that the records take; the oldest go first")
	flags.DurationVar(&cfg.CollectGrace, "collect-grace", time.Hour, "how long the store keeps data that nothing refers to any more")
	flags.DurationVar(&cfg.HostLease, "host-lease", 15*time.Second, `how long a host that is cut off runs sandboxes with on_host_loss = "restore"`)
	flags.DurationVar(&cfg.HostLostAfter, "host-lost-after", 5*time.Minute, "the silence after which a host's other sandboxes end")
	return cmd
}
