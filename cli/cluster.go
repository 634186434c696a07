package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/atomicfile"
	"github.com/warren-vm/warren/internal/pki"
)

func nodesCommand(a *app) *cobra.Command {
	type T = client.Node
	cmd := listCommand(a, "the control plane's nodes", []column[T]{
		{"ID", func(n T) any { return n.ID }},
		{"Hostname", func(n T) any { return n.Hostname }},
		{"Address", func(n T) any { return n.Address }},
		{"Role", func(n T) any { return n.Role }},
		{"Reachable", func(n T) any { return n.Reachable }},
		{"Joined", func(n T) any { return n.JoinedAt }},
	}, (*client.Client).Nodes)
	cmd.Use, cmd.Aliases = "nodes", nil
	return cmd
}

func joinTokenCommand(a *app) *cobra.Command {
	ttl := seconds(3600)
	cmd := a.remote("token ROLE", `Print a new token that lets a "node" or a "host" join`, func(ctx context.Context, args []string) error {
		t, err := a.api.CreateJoinToken(ctx, client.JoinTokenRequest{Role: args[0], TTLSeconds: int(ttl)})
		if err != nil {
			return err
		}
		return a.result(t, t.Token)
	})
	cmd.Flags().Var(&ttl, "ttl", "how long the token is valid")
	cmd.AddCommand(listJoinTokensCommand(a), revokeJoinTokenCommand(a))
	return cmd
}

func listJoinTokensCommand(a *app) *cobra.Command {
	type T = client.JoinToken
	return listCommand(a, "the join tokens that are valid", []column[T]{
		{"ID", func(t T) any { return t.ID }},
		{"Role", func(t T) any { return t.Role }},
		{"Created", func(t T) any { return t.CreatedAt }},
		{"Expires", func(t T) any { return t.ExpiresAt }},
	}, (*client.Client).JoinTokens)
}

func revokeJoinTokenCommand(a *app) *cobra.Command {
	return a.remote("revoke TOKEN", "Revoke a join token, given its ID or itself. Members that joined with it stay", func(ctx context.Context, args []string) error {
		id := pki.TokenID(args[0])
		if err := a.api.RevokeJoinToken(ctx, id); err != nil {
			return withListHint(err, "cluster token list")
		}
		return a.result(map[string]string{"id": id}, "Revoked join token "+id+".")
	})
}

func removeNodeCommand(a *app) *cobra.Command {
	return removeCommand(a, "remove NODE", "Take a node, alive or dead, out of the cluster for good",
		(*client.Client).RemoveNode, "cluster nodes", "id", "Removed node %s.")
}

func backupCommand(a *app) *cobra.Command {
	type T = client.Backup
	cmd := a.remote("backup FILE", "Write the control plane's state to a new file, and keep its data in the store", func(ctx context.Context, args []string) error {
		id, err := a.saveBackup(ctx, args[0])
		if err != nil {
			return err
		}
		return a.result(map[string]string{"id": id, "file": args[0]},
			fmt.Sprintf("Wrote backup %s to %s. The store keeps its data until `warren cluster backup delete %[1]s`.\n"+
				"To restore its secrets you also need secrets.key from a node's data directory. Keep a copy apart from the backup.", id, args[0]))
	})
	cmd.AddCommand(
		listCommand(a, "the backups whose data the store keeps", []column[T]{
			{"ID", func(b T) any { return b.ID }},
			{"Captures", func(b T) any { return b.Captures }},
			{"Created", func(b T) any { return b.CreatedAt }},
		}, (*client.Client).Backups),
		removeCommand(a, "delete BACKUP", "Stop keeping a backup's data, which makes its file useless",
			(*client.Client).DeleteBackup, "cluster backup list", "id", "Deleted backup %s."))
	return cmd
}

// saveBackup writes a backup to a new file that only its owner can read. A failure leaves no file.
func (a *app) saveBackup(ctx context.Context, path string) (id string, err error) {
	if _, err := os.Lstat(path); err == nil {
		return "", fmt.Errorf("%s exists already; name a new file", path)
	}
	ctx, stop := interruptible(ctx)
	defer stop()
	err = atomicfile.Fill(path, 0o600, func(w io.Writer) (err error) {
		id, err = a.api.CreateBackup(ctx, w)
		return err
	})
	if err == nil {
		return id, nil
	}
	if id != "" {
		cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
		defer cancel()
		if a.api.DeleteBackup(cleanup, id) != nil {
			err = fmt.Errorf("%w\nRun `warren cluster backup delete %s`, or the store keeps its data", err, id)
		}
	}
	return "", err
}

func restoreCommand(a *app) *cobra.Command {
	var dir string
	var opts controlplane.RestoreOptions
	cmd := local("restore FILE", "Make the first node of a cluster from a backup, in an empty data directory", func(cmd *cobra.Command) error {
		file, err := os.Open(cmd.Flags().Arg(0))
		if err != nil {
			return err
		}
		defer file.Close()
		b, err := controlplane.RestoreWith(dir, file, opts)
		if err != nil {
			return err
		}
		return a.result(b, fmt.Sprintf("Restored backup %s of %s. Start `warren server --data-dir %s`, without --join. It deletes nothing until `warren cluster store confirm`.",
			b.ID, b.CreatedAt.Local().Format(time.RFC3339), shellQuote(dir)))
	})
	cmd.Flags().StringVar(&dir, "data-dir", defaultServerDir, "the new node's data `directory`")
	cmd.Flags().StringVar(&opts.KeyFile, "key-file", "", "a copy of the `file` secrets.key from the data directory of one of the old nodes")
	cmd.Flags().BoolVar(&opts.WithoutSecrets, "without-secrets", false, "if that key is lost, leave out secrets, registry logins and proxies' passwords")
	cmd.MarkFlagsMutuallyExclusive("key-file", "without-secrets")
	return cmd
}

func storeCommand(a *app) *cobra.Command {
	cmd := a.remote("store", "Show which store is the cluster's, and whether the cluster may delete in it", func(ctx context.Context, _ []string) error {
		return a.showStore(a.api.Store(ctx))
	})
	cmd.AddCommand(
		a.remote("adopt HOST", "Make a host's store the cluster's, after a move or a mistake on the first host", func(ctx context.Context, args []string) error {
			s, err := a.api.AdoptStore(ctx, client.AdoptStoreRequest{Host: args[0]})
			return a.showStore(s, withListHint(err, "host list"))
		}),
		a.remote("confirm", "Let a restored cluster delete what its backup does not know, and no other cluster ever again", func(ctx context.Context, _ []string) error {
			return a.showStore(a.api.ConfirmRestore(ctx))
		}))
	return cmd
}

func (a *app) showStore(s client.Store, err error) error {
	if err != nil {
		return err
	}
	which := "The cluster has adopted no store; see `warren host list`."
	if s.ID != "" {
		which = fmt.Sprintf("The cluster's store has the identity %s, and hosts reach it as %s.", s.ID, strings.Join(s.Locations, " or "))
	}
	var deletion string
	switch {
	case s.Unconfirmed:
		deletion = fmt.Sprintf("The cluster was restored from a backup, and deletes nothing until `warren cluster store confirm`.\n"+
			"Its hosts keep %d VMs and %d captures that the backup does not know.", s.UnknownVMs, s.UnknownCaptures)
		if s.UncountedHosts > 0 {
			deletion += fmt.Sprintf("\nThat leaves out %d of the hosts, which have not reported and may keep more; see `warren host list`.", s.UncountedHosts)
		}
	case s.Superseded:
		deletion = "A restored cluster has taken the store over, and this one deletes nothing in it."
	case s.Full:
		deletion = "The store is full or nearly so, and collection keeps nothing for a grace period."
	}
	return a.result(s, which+"\n"+cmp.Or(deletion, "This cluster alone deletes in it."))
}
