package cli

import (
	"log/slog"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane"
)

func (a *app) server() *cobra.Command {
	var cfg controlplane.Config
	cmd := local("server", "Run the control plane", func(cmd *cobra.Command) error {
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
		defer stop()
		cfg.Logger = slog.New(slog.NewTextHandler(a.stderr, nil))
		return controlplane.Run(ctx, cfg)
	})
	flags := cmd.Flags()
	flags.StringVar(&cfg.DataDir, "data-dir", "/var/lib/warren-server", "the `directory` of the Raft log, admin.key and join.token")
	flags.StringVar(&cfg.Listen, "listen", defaultListen, "the `address` of the API and the gateway")
	flags.StringVar(&cfg.ClusterListen, "cluster-listen", "127.0.0.1:8001", "the `address` that hosts connect to")
	flags.StringVar(&cfg.TLSCertFile, "tls-cert", "", "a PEM `file` with the API's certificate chain")
	flags.StringVar(&cfg.TLSKeyFile, "tls-key", "", "a PEM `file` with the certificate's key")
	flags.StringVar(&cfg.Domain, "domain", "", "the `domain` under which PORT-SANDBOX names reach the gateway")
	return cmd
}
