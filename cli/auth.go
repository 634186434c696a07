package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/internal/flagenv"
)

var contextName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$`)

// contextInfo is a context without its key, for printing.
type contextInfo struct {
	Name     string `json:"name"`
	Endpoint string `json:"endpoint"`
	Current  bool   `json:"current"`
}

func authCommand(a *app) *cobra.Command {
	command := func(use, short string, run func(ctx context.Context, args []string) error) *cobra.Command {
		return &cobra.Command{
			Use: use, Short: short, Args: arguments(use),
			RunE: func(cmd *cobra.Command, args []string) error { return run(cmd.Context(), args) },
		}
	}
	add := command("login [NAME]", "Check a key, store it under a name, and make that context the current one", a.addContext)
	add.Long = add.Short + `.

On a terminal this asks for what --endpoint and --api-key do not give. Otherwise the endpoint is
WARREN_ENDPOINT, and the key is standard input or else WARREN_API_KEY. NAME defaults to "default".`
	add.Example = "  warren auth login\n  warren auth login prod --endpoint https://warren.example.com < key.txt"

	list := command("list", "List contexts, without their keys", func(context.Context, []string) error {
		c, err := loadConfig()
		if err != nil {
			return err
		}
		var all []contextInfo
		for _, name := range c.names() {
			all = append(all, contextInfo{name, c.Contexts[name].Endpoint, name == c.Current})
		}
		return printTable(a, all, []column[contextInfo]{
			{"Name", func(c contextInfo) any { return c.Name }},
			{"Endpoint", func(c contextInfo) any { return c.Endpoint }},
			{"Current", func(c contextInfo) any { return c.Current }},
		})
	})
	list.Aliases = []string{"ls"}

	use := command("use NAME", "Make a context the current one", func(_ context.Context, args []string) error {
		var l login
		if err := editConfig(func(c *config) (err error) {
			c.Current = args[0]
			l, err = c.find(args[0])
			return err
		}); err != nil {
			return err
		}
		return a.printCurrentContext(args[0], l)
	})

	remove := command("logout [NAME]", "Forget a context, by default the current one; its key stays valid", func(_ context.Context, args []string) error {
		var name string
		if err := editConfig(func(c *config) error {
			if name = cmp.Or(append(args, a.context, flagenv.Lookup("context"), c.Current)...); name == c.Current {
				c.Current = ""
			}
			if name == "" {
				return errors.New("no context is current\n`warren auth list` shows what exists")
			}
			_, err := c.find(name)
			delete(c.Contexts, name)
			return err
		}); err != nil {
			return err
		}
		return a.result(map[string]string{"name": name}, name)
	})
	use.ValidArgsFunction, remove.ValidArgsFunction = completeContexts, completeContexts
	return group("auth", "Keep endpoints and keys under names", add, list, use, remove)
}

func (a *app) addContext(ctx context.Context, args []string) error {
	name := cmp.Or(append(args, a.context, "default")...)
	if !contextName.MatchString(name) {
		return fmt.Errorf("%q is not a context's name: use up to 63 letters, digits, dots, hyphens and underscores\nAn endpoint goes after --endpoint", name)
	}
	c, err := loadConfig()
	if err != nil {
		return err
	}
	l := login{cmp.Or(a.endpoint, flagenv.Lookup("endpoint"), c.Contexts[name].Endpoint, "http://"+defaultListen), a.apiKey}
	if a.endpoint == "" && terminal(a.stdin) != nil {
		typed, err := a.ask("Endpoint ["+l.Endpoint+"]: ", false)
		if err != nil {
			return err
		}
		l.Endpoint = cmp.Or(flagenv.Clean(typed), l.Endpoint)
	}
	if l.APIKey == "" {
		typed, err := a.askSecret("API key: ")
		if err != nil {
			return err
		}
		if l.APIKey = cmp.Or(flagenv.Clean(typed), flagenv.Lookup("api-key")); l.APIKey == "" {
			return errors.New("no API key\nType it, or give it on standard input. A new cluster's first key is admin.key in its data directory")
		}
	}
	if err := a.useLogin(l); err != nil {
		return err
	}
	a.showProgress("Checking the key", nil)
	me, err := a.api.WhoAmI(ctx)
	if err != nil {
		return fmt.Errorf("nothing was stored: %w", err)
	}
	if err := editConfig(func(c *config) error {
		c.Current, c.Contexts[name] = name, l
		return nil
	}); err != nil {
		return err
	}
	a.say("The key has the role %s in the team %s. It is stored in %s.", me.Role, me.Team, configPath())
	return a.printCurrentContext(name, l)
}

// printCurrentContext reports a new current context, and warns of variables that override it.
func (a *app) printCurrentContext(name string, l login) error {
	for _, v := range [][2]string{{"context", name}, {"endpoint", l.Endpoint}, {"api-key", l.APIKey}} {
		if value := flagenv.Lookup(v[0]); value != "" && value != v[1] {
			a.say("%s is set, and wins over the current context. Unset it, or use --context %s.", flagenv.Name(v[0]), name)
		}
	}
	return a.result(contextInfo{name, l.Endpoint, true}, fmt.Sprintf("Using %s (%s).", name, l.Endpoint))
}
