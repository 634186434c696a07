package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
)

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
	case s.Superseded:
		deletion = "A restored cluster has taken the store over, and this one deletes nothing in it."
	case s.Full:
		deletion = "The store is full or nearly so, and collection keeps nothing for a grace period."
	}
	return a.result(s, which+"\n"+cmp.Or(deletion, "This cluster alone deletes in it."))
}
