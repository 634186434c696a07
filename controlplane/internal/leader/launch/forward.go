package launch

import (
	"net/http"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// PasswordName returns the name by which hosts ask for a proxy's password, if it has one. No secret has such a name.
func PasswordName(p state.Proxy) string {
	if p.Sealed == nil {
		return ""
	}
	return "proxy/" + ids.Hash(string(p.Sealed))[:32]
}

// ProxyOf returns the SOCKS5 proxy that carries the sandbox's traffic, or nil. A pool's beats the sandbox's own.
func ProxyOf(view state.View, sb state.Sandbox) (_ *state.Proxy, ofPool bool) {
	return chooseProxy(sb.Egress, view.Pools().RulesOf(sb.Team, view.LineageOf(sb.Origin)))
}

func chooseProxy(own state.Egress, pools []state.Rules) (_ *state.Proxy, ofPool bool) {
	for _, rules := range pools {
		if p := proxyIn(rules.Egress); p != nil {
			return p, true
		}
	}
	return proxyIn(own), false
}

func proxyIn(e state.Egress) *state.Proxy {
	if e.Forward == nil {
		return nil
	}
	return e.Forward.Proxy
}

// bypassesProxy reports whether one of the pools has another proxy than the one in use. Traffic cannot go through both.
func bypassesProxy(pools []state.Rules, used *state.Proxy) bool {
	for _, rules := range pools {
		if p := proxyIn(rules.Egress); p != nil && p.Address != used.Address {
			return true
		}
	}
	return false
}

// forwardingOf returns nil if the host's proxy has nothing to add to the sandbox's traffic.
func forwardingOf(view state.View, sb state.Sandbox, pools []state.Rules) *hostrpc.Forwarding {
	rules := appendRules(nil, sb.Egress.Forward)
	for _, pool := range pools {
		rules = appendRules(rules, pool.Egress.Forward)
	}
	p, ofPool := chooseProxy(sb.Egress, pools)
	if rules == nil && p == nil {
		return nil
	}
	f := &hostrpc.Forwarding{Team: sb.Team, Rules: rules}
	if rules != nil {
		key, _ := view.Secrets().Key() // rules are not admitted before there is one
		f.Authority = key.ProxyAuthority
	}
	if p != nil {
		f.Proxy = hostProxy(*p, ofPool)
	}
	return f
}

func hostProxy(p state.Proxy, ofPool bool) *hostrpc.SOCKSProxy {
	return &hostrpc.SOCKSProxy{
		Address: p.Address, OfPool: ofPool, Username: p.Username, Password: PasswordName(p), TLS: p.TLS, ServerName: p.ServerName, CACert: p.CACert,
	}
}

func appendRules(all []hostrpc.HeaderRules, f *state.Forward) []hostrpc.HeaderRules {
	if f == nil || len(f.Headers) == 0 {
		return all
	}
	rules := make(hostrpc.HeaderRules, len(f.Headers))
	for domain, headers := range f.Headers {
		rules[domain] = make(map[string]string, len(headers))
		for name, value := range headers {
			rules[domain][http.CanonicalHeaderKey(name)] = value
		}
	}
	return append(all, rules)
}
