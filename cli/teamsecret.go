package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
)

// maxValueBytes is above the API's limit on a secret or a password, so that the API refuses what is cut off here.
const maxValueBytes = 64 << 10

func secretCommand(a *app) *cobra.Command {
	type T = client.Secret
	columns := []column[T]{
		{"Name", func(s T) any { return s.Name }},
		{"Placeholder", func(s T) any { return s.Placeholder }},
		{"Version", func(s T) any { return s.Version }},
		{"Domains", func(s T) any { return strings.Join(s.Domains, ",") }},
		{"Headers", func(s T) any { return strings.Join(s.Headers, ",") }},
		{"Updated", func(s T) any { return s.UpdatedAt }},
	}
	change := func(ctx context.Context, ref string, c client.SecretChange) error {
		s, err := a.api.UpdateSecret(ctx, ref, c)
		if err != nil {
			return withListHint(err, "secret list")
		}
		return printItem(a, s, columns)
	}
	var headers []string
	bind := a.remote("bind SECRET DOMAIN...", "Let a secret be sent to these domains and no others", func(ctx context.Context, args []string) error {
		return change(ctx, args[0], client.SecretChange{Domains: args[1:], Headers: headers})
	})
	bind.Flags().StringArrayVar(&headers, "header", nil, boundHeaderHelp)
	unbind := a.remote("unbind SECRET", "Let any key of the team send a secret anywhere, and so read it", func(ctx context.Context, args []string) error {
		return change(ctx, args[0], client.SecretChange{Domains: []string{}})
	})
	return group("secret", "Manage the values that hosts put in sandboxes' requests", setSecretCommand(a), bind, unbind,
		listCommand(a, "secrets", columns, (*client.Client).Secrets), getCommand(a, "secret", columns, (*client.Client).Secret),
		removeCommand(a, "delete SECRET", "Delete a secret, so that requests which would carry it fail", (*client.Client).DeleteSecret, "secret list", "name", "%s"))
}

const boundHeaderHelp = "the `name` of a header that may carry the bound secret (repeatable; at first Authorization, X-Api-Key, Api-Key and X-Goog-Api-Key)"

func setSecretCommand(a *app) *cobra.Command {
	var file string
	var c client.SecretChange
	cmd := a.remote("set SECRET", "Store a secret or give it a new value, and print its placeholder", func(ctx context.Context, args []string) (err error) {
		if c.Value, err = a.readValue(file, "Value: "); err != nil {
			return err
		}
		s, err := a.api.UpdateSecret(ctx, args[0], c)
		if errors.Is(err, client.ErrNotFound) {
			s, err = a.api.CreateSecret(ctx, client.SecretSpec{Name: args[0], Value: c.Value, Domains: c.Domains, Headers: c.Headers})
		}
		if err != nil {
			return err
		}
		return a.result(s, s.Placeholder)
	})
	// The usual refusal would repeat the argument, and the API's log would hold it.
	cmd.Args = cobra.MatchAll(func(_ *cobra.Command, args []string) error {
		if len(args) > 1 || len(args) == 1 && strings.Contains(args[0], "=") {
			return errors.New("the value comes from standard input or --file, since other users of this machine can read arguments")
		}
		return nil
	}, cmd.Args)
	cmd.Long = cmd.Short + ".\n\nThe value is read from standard input or --file, less one line break at its end. Without --domain, a secret keeps the binding that it has."
	cmd.Example = "  printenv OPENAI_API_KEY | warren secret set openai --domain api.openai.com"
	cmd.Flags().StringVar(&file, "file", "", "the `file` that holds the value")
	cmd.Flags().StringArrayVar(&c.Domains, "domain", nil, "bind the secret to this `domain`, or *.domain (repeatable)")
	cmd.Flags().StringArrayVar(&c.Headers, "header", nil, boundHeaderHelp)
	return cmd
}

// readValue reads a file or, if path is empty or "-", standard input. It drops one line break at the end.
func (a *app) readValue(path, prompt string) (string, error) {
	from := a.stdin
	if path != "" && path != "-" {
		f, err := os.Open(path)
		if err != nil {
			return "", err
		}
		defer f.Close()
		from = f
	} else if terminal(a.stdin) != nil {
		line, err := a.ask(prompt, true)
		if err != nil {
			return "", err
		}
		from = strings.NewReader(line)
	}
	data, err := io.ReadAll(io.LimitReader(from, maxValueBytes))
	if err != nil {
		return "", fmt.Errorf("read the value: %w", err)
	}
	value := strings.TrimSuffix(strings.TrimSuffix(string(data), "\n"), "\r")
	if value == "" || !utf8.ValidString(value) {
		return "", errors.New("the value is empty, or is not UTF-8")
	}
	return value, nil
}
