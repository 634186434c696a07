package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/pki"
)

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
