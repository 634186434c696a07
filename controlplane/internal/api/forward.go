package api

import (
	"cmp"
	"crypto/x509"
	"maps"
	"math"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// This file reads, checks and shows the rules that set headers, and SOCKS5 proxies. No message quotes a header's
// value or a proxy's address, which may hold a credential.

const (
	maxRuleDomains    = 64
	maxRuleBytes      = 16 << 10
	maxProxyLogin     = 255
	maxProxyCertBytes = 8192
)

// fixedHeaders say where a request goes or how it is framed. Neither they nor a Proxy- header can be set.
var fixedHeaders = []string{"Host", "Connection", "Keep-Alive", "Content-Length", "Transfer-Encoding", "Te", "Trailer", "Upgrade", "Expect"}

// newForward returns nil if there is nothing in it.
func newForward(headers map[string]map[string]string, proxy *state.Proxy) *state.Forward {
	if len(headers) == 0 && proxy == nil {
		return nil
	}
	return &state.Forward{Headers: headers, Proxy: proxy}
}

func readForward(headers map[string]map[string]string, p *client.EgressProxy) *state.Forward {
	if p == nil {
		return newForward(headers, nil)
	}
	return newForward(headers, &state.Proxy{Address: p.Address, Username: p.Username, Password: p.Password, TLS: p.TLS, ServerName: p.ServerName, CACert: p.CACert})
}

func showForward(f *state.Forward) (headers map[string]map[string]string, proxy *client.EgressProxy) {
	if f == nil {
		return nil, nil
	}
	if p := f.Proxy; p != nil {
		proxy = &client.EgressProxy{Address: p.Address, Username: p.Username, TLS: p.TLS, ServerName: p.ServerName, CACert: p.CACert}
	}
	return f.Headers, proxy
}

// checkForward also puts the domains in lower case, and trims the headers' values.
func checkForward(f *state.Forward, names fieldNames) error {
	if f == nil {
		return nil
	}
	rules, size := make(map[string]map[string]string, len(f.Headers)), 0
	for _, given := range slices.Sorted(maps.Keys(f.Headers)) {
		domain := strings.TrimSuffix(strings.ToLower(given), ".")
		if !hostrpc.IsDomain(given) {
			return invalidf(`%s: %.100q is not a domain, or "*." and a domain`, names.headers, given)
		} else if rules[domain] != nil {
			return invalidf("%s has %s twice", names.headers, domain)
		}
		rules[domain], size = map[string]string{}, size+len(domain)
		seen := map[string]bool{}
		for _, name := range slices.Sorted(maps.Keys(f.Headers[given])) {
			where, value := names.headers+": the rule for "+domain, strings.Trim(f.Headers[given][name], " \t")
			if err := cmp.Or(checkHeaderName(where, name), checkHeaderValue(where, name, value)); err != nil {
				return err
			} else if seen[strings.ToLower(name)] {
				return invalidf("%s sets %.100s twice", where, name)
			}
			seen[strings.ToLower(name)], rules[domain][name], size = true, value, size+len(name)+len(value)
		}
	}
	f.Headers = rules
	return cmp.Or(checkRange("the number of domains in "+names.headers, len(rules), 0, maxRuleDomains),
		checkRange("the size of "+names.headers, size, 0, maxRuleBytes), checkProxy(names.proxy, f.Proxy))
}

func checkHeaderName(where, name string) error {
	if !httpguts.ValidHeaderFieldName(name) {
		return invalidf("%s has a header whose name is empty, or holds a space, a colon or another character that a name cannot", where)
	}
	if name = http.CanonicalHeaderKey(name); slices.Contains(fixedHeaders, name) || strings.HasPrefix(name, "Proxy-") {
		return invalidf("%s cannot set %.100s, which says where a request goes or how it is framed", where, name)
	}
	return nil
}

func checkHeaderValue(where, name, value string) error {
	placeholders := hostrpc.Placeholders(value)
	switch {
	case !httpguts.ValidHeaderFieldValue(value):
		return invalidf("%s: the value of %.100s holds a line break or another control character", where, name)
	case strings.Contains(value, "${e2b.identity."):
		return invalidf("%s: the value of %.100s names an identity token, which is not supported: Warren has no IAM tokens", where, name)
	case strings.Count(value, "${e2b.") != len(placeholders) || slices.ContainsFunc(placeholders, func(secret string) bool {
		return !secretNamePattern.MatchString(strings.TrimPrefix(secret, hostrpc.RandomPrefix))
	}):
		return invalidf("%s: the value of %.100s has a placeholder that is not of the form %s", where, name, hostrpc.Placeholder("NAME"))
	}
	return nil
}

func checkProxy(field string, p *state.Proxy) error {
	if p == nil {
		return nil
	}
	isHost := func(name string) bool { return isAddress(name) || hostrpc.IsDomain(name) && name[0] != '*' }
	host, portText, err := net.SplitHostPort(p.Address)
	port, badPort := strconv.ParseUint(portText, 10, 16)
	switch {
	case err != nil || badPort != nil || port == 0 || !isHost(host):
		return invalidf("%s: the address must be a domain or an IPv4 address, a colon and a port, with no scheme and no login", field)
	case len(p.Username) > maxProxyLogin || len(p.Password) > maxProxyLogin:
		return invalidf("%s: the username and the password have at most %d bytes each", field, maxProxyLogin)
	case p.Password != "" && p.Username == "":
		return invalidf("%s has a password and no username", field)
	case strings.Contains(p.Username+p.Password, "${e2b."):
		return invalidf("%s: the login cannot hold a placeholder; the password is stored encrypted as it is", field)
	case !p.TLS && p.ServerName+p.CACert != "":
		return invalidf("%s has a server's name or an authority's certificate, and TLS is off", field)
	case p.ServerName != "" && !isHost(p.ServerName):
		return invalidf("%s: the server's name %.100q is not a domain or an IPv4 address", field, p.ServerName)
	case len(p.CACert) > maxProxyCertBytes || strings.Contains(p.CACert, "PRIVATE KEY") || p.CACert != "" && !x509.NewCertPool().AppendCertsFromPEM([]byte(p.CACert)):
		return invalidf("%s: the authority must be PEM certificates and no key, of at most %d bytes", field, maxProxyCertBytes)
	}
	return nil
}

// admitForward makes the checked rules of a create fit to store.
func (a *api) admitForward(r request, source string, f *state.Forward) error {
	if f == nil {
		return nil
	}
	// A source that is not found here is an image, which has no pool, or else the create refuses it.
	view := a.Store.View()
	var lineage state.Lineage
	if src, err := launch.FindSource(view, r.team, cmp.Or(source, state.BaseTemplate)); err == nil {
		lineage = src.OriginAt(math.MaxUint64).Lineage
	}
	return r.leader.Secrets.Admit(r.team, lineage, f)
}

// replaceEgress checks rules, and gives them to the sandbox that the request names.
func (a *api) replaceEgress(r request, e state.Egress, names fieldNames) (state.Sandbox, error) {
	view := a.Store.View()
	sb, missing := view.Sandbox(r.team, r.param("id"))
	if err := cmp.Or(checkEgress(e, names), missing); err != nil {
		return sb, err
	}
	if err := r.leader.Secrets.Admit(r.team, view.LineageOf(sb.Origin), e.Forward); err != nil {
		return sb, err
	}
	return r.leader.Sandboxes.SetEgress(r.Context(), r.team, sb.ID, e)
}
