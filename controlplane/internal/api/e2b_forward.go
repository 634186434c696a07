package api

import (
	"maps"
	"strings"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// e2bForward is network.rules and network.egressProxy, in requests and in a sandbox's details.
type e2bForward struct {
	Rules       map[string][]e2bRule `json:"rules,omitempty"`
	EgressProxy *e2bProxy            `json:"egressProxy,omitempty"`
}

type e2bRule struct {
	Transform struct {
		Headers map[string]string `json:"headers,omitempty"`
	} `json:"transform"`
}

type e2bProxy struct {
	Address  string       `json:"address"`
	Username string       `json:"username,omitempty"`
	Password string       `json:"password,omitempty"`
	TLS      *e2bProxyTLS `json:"tls,omitempty"`
}

type e2bProxyTLS struct {
	Enabled    bool   `json:"enabled"`
	ServerName string `json:"serverName,omitempty"`
	CACert     string `json:"caCert,omitempty"`
}

// read joins each domain's rules into one. A later rule's header replaces an earlier one's.
func (w e2bForward) read() *state.Forward {
	headers := map[string]map[string]string{}
	for domain, rules := range w.Rules {
		joined := map[string]string{}
		for _, rule := range rules {
			replaced := map[string]bool{}
			for name := range rule.Transform.Headers {
				replaced[strings.ToLower(name)] = true
			}
			maps.DeleteFunc(joined, func(name, _ string) bool { return replaced[strings.ToLower(name)] })
			maps.Copy(joined, rule.Transform.Headers)
		}
		headers[domain] = joined
	}
	p := w.EgressProxy
	if p == nil {
		return newForward(headers, nil)
	}
	proxy := &state.Proxy{Address: p.Address, Username: p.Username, Password: p.Password}
	if p.TLS != nil {
		proxy.TLS, proxy.ServerName, proxy.CACert = p.TLS.Enabled, p.TLS.ServerName, p.TLS.CACert
	}
	return newForward(headers, proxy)
}

// e2bForwardOf leaves out what E2B does: the proxy's password and authority, and headers with randomized placeholders.
func e2bForwardOf(f *state.Forward) (w e2bForward) {
	if f == nil {
		return w
	}
	w.Rules = map[string][]e2bRule{}
	for domain, headers := range f.Headers {
		var rule e2bRule
		rule.Transform.Headers = maps.Clone(headers)
		maps.DeleteFunc(rule.Transform.Headers, func(_, value string) bool { return hostrpc.HasRandomPlaceholder(value) })
		if w.Rules[domain] = []e2bRule{}; len(headers) > 0 {
			w.Rules[domain] = []e2bRule{rule}
		}
	}
	if p := f.Proxy; p != nil {
		if w.EgressProxy = (&e2bProxy{Address: p.Address, Username: p.Username}); p.TLS {
			w.EgressProxy.TLS = &e2bProxyTLS{Enabled: true, ServerName: p.ServerName}
		}
	}
	return w
}
