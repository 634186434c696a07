package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/warren-vm/warren/controlplane/client"
)

// egressFlags are a sandbox's outbound rules on a command line.
type egressFlags struct {
	rules                client.Egress
	headers, checked     []string
	proxy                client.EgressProxy
	passwordFile, caFile string
}

func (e *egressFlags) add(flags *pflag.FlagSet) {
	// Unlike lists with commas, these send an empty entry on, so that the API refuses it.
	flags.StringArrayVar(&e.rules.DenyOut, "deny-out", nil, "block an IPv4 `address` or range (repeatable)")
	flags.StringArrayVar(&e.rules.AllowOut, "allow-out", nil, "exempt an IPv4 `address` or range from what is blocked, or a domain if everything is (repeatable)")
	flags.StringArrayVar(&e.rules.DNSServers, "dns-server", nil, "let a sandbox with allowed domains reach the DNS server at this IPv4 `address` (repeatable)")
	flags.BoolVar(&e.rules.NoInternet, "no-internet", false, "block everything that --allow-out does not name")
	flags.StringArrayVar(&e.headers, "header", nil, "set a header on HTTPS requests to a domain, as `DOMAIN=NAME:VALUE`, where ${e2b.secrets.SECRET} stands for a secret (repeatable)")
	flags.StringArrayVar(&e.checked, "check-host", nil, "open the TLS of a `domain` and refuse its requests for other hosts, as --header does too (repeatable)")
	flags.StringVar(&e.proxy.Address, "proxy", "", "send all outbound TCP through the SOCKS5 proxy at `HOST:PORT`")
	flags.StringVar(&e.proxy.Username, "proxy-username", "", "the `name` to log in to the proxy with")
	flags.StringVar(&e.passwordFile, "proxy-password-file", "", "the `file` that holds the proxy's password, or - for standard input")
	flags.BoolVar(&e.proxy.TLS, "proxy-tls", false, "connect to the proxy over TLS")
	flags.StringVar(&e.proxy.ServerName, "proxy-server-name", "", "the `name` in the proxy's certificate (default: its host)")
	flags.StringVar(&e.caFile, "proxy-ca-file", "", "the PEM `file` of the authorities to trust for the proxy (default: the host's)")
}

func (e *egressFlags) read(a *app) (_ client.Egress, err error) {
	rules, proxy := e.rules, e.proxy
	if len(e.checked)+len(e.headers) > 0 {
		rules.Headers = map[string]map[string]string{}
	}
	for _, domain := range e.checked {
		rules.Headers[domain] = map[string]string{}
	}
	for i, flag := range e.headers {
		domain, header, _ := strings.Cut(flag, "=")
		name, value, ok := strings.Cut(header, ":")
		if _, twice := rules.Headers[domain][name]; !ok || twice { // the flag is not quoted, since it may hold a credential
			return rules, fmt.Errorf("--header number %d: write it as DOMAIN=NAME:VALUE, once for each domain and name", i+1)
		}
		if rules.Headers[domain] == nil {
			rules.Headers[domain] = map[string]string{}
		}
		rules.Headers[domain][name] = value
	}
	if e.passwordFile != "" {
		if proxy.Password, err = a.readValue(e.passwordFile, "The proxy's password: "); err != nil {
			return rules, fmt.Errorf("--proxy-password-file: %w", err)
		}
	}
	if e.caFile != "" {
		pem, err := os.ReadFile(e.caFile)
		if err != nil {
			return rules, err
		} else if proxy.CACert = string(pem); len(pem) == 0 {
			return rules, fmt.Errorf("%s is empty", e.caFile)
		}
	}
	if proxy.Address != "" {
		rules.Proxy = &proxy
	} else if proxy != (client.EgressProxy{}) {
		return rules, errors.New("the flags that begin with --proxy- need --proxy")
	}
	return rules, nil
}

func egressCommand(a *app) *cobra.Command {
	var flags egressFlags
	var open bool
	cmd := a.remote("egress SANDBOX", "Replace all of a sandbox's own outbound rules", func(ctx context.Context, args []string) error {
		rules, err := flags.read(a)
		if err != nil {
			return err
		}
		if none := reflect.ValueOf(rules).IsZero(); none != open {
			return errors.New("give either the new rules, or --clear to remove them all")
		}
		sb, err := a.api.SetEgress(ctx, args[0], rules)
		if err != nil {
			return withListHint(err, "ls")
		}
		return a.result(sb, sb.ID)
	})
	flags.add(cmd.Flags())
	cmd.Flags().BoolVar(&open, "clear", false, "remove the rules")
	return cmd
}
