package hostrpc

import (
	"maps"
	"net/http"
	"strings"
)

// Forwarding says what a host's proxy does with the traffic that Egress permits. It permits nothing
// itself. It names secrets and holds no value of one, so a host may keep it on its disk.
type Forwarding struct {
	// Team owns the secrets that Rules and Proxy name.
	Team string `json:"team"`
	// Rules holds sets of rules: the sandbox's own, and then those of each pool that binds it.
	Rules []HeaderRules `json:"rules,omitempty"`
	// Authority is the DER certificate that the guest must trust. It is set if Rules is, and is the
	// same on every host. See SignProxy.
	Authority []byte `json:"authority,omitempty"`
	// Proxy, if set, carries all of the guest's outbound TCP.
	Proxy *SOCKSProxy `json:"proxy,omitempty"`
}

// HeaderRules maps a domain in lower case, or "*." and one, to the headers that are set on HTTPS
// requests to it. Names of headers are canonical. Values can hold placeholders.
type HeaderRules map[string]map[string]string

// SOCKSProxy is a user's SOCKS5 proxy.
type SOCKSProxy struct {
	// Address is host:port. The private ranges stay closed to it.
	Address string `json:"address"`
	// OfPool says that a pool chose the proxy. Otherwise the sandbox's owner did, and the host connects to
	// it only if Egress.Within permits that, since the proxy could pass the traffic on to anywhere.
	OfPool   bool   `json:"of_pool,omitempty"`
	Username string `json:"username,omitempty"`
	// Password is the name by which WatchSecrets gives the password.
	Password string `json:"password,omitempty"`
	// TLS wraps the connection to the proxy. ServerName defaults to the host in Address. CACert holds
	// PEM certificates that replace the host's own roots, for that connection alone.
	TLS        bool   `json:"tls,omitempty"`
	ServerName string `json:"server_name,omitempty"`
	CACert     string `json:"ca_cert,omitempty"`
}

// Covers reports whether a pattern in lower case stands for the name. The name can itself begin with
// "*.", and then the pattern must stand for all that it does.
func Covers(pattern, name string) bool {
	suffix, wild := strings.CutPrefix(pattern, "*")
	return pattern == name || wild && strings.HasSuffix(name, suffix)
}

// match returns the headers of the name's own rule, or else those of the longest wildcard that covers it.
func (r HeaderRules) match(name string) map[string]string {
	if headers, ok := r[name]; ok {
		return headers
	}
	for _, rest, more := strings.Cut(name, "."); more; _, rest, more = strings.Cut(rest, ".") {
		if headers, ok := r["*."+rest]; ok {
			return headers
		}
	}
	return nil
}

// Opens reports whether the proxy must open TLS to the name, which is in lower case and has no dot at its end.
// A rule with no headers opens it too, so that each request's Host is checked.
func (f *Forwarding) Opens(name string) bool {
	if f == nil {
		return false
	}
	for _, rules := range f.Rules {
		if rules.match(name) != nil {
			return true
		}
	}
	return false
}

// SetHeaders applies the rules to a request that will go over TLS to a server that has proved to be name.
// Never call it for plain HTTP. secret returns one of the Team's secrets. After an error, which is fit to show
// to the guest, the request must not be sent.
func (f *Forwarding) SetHeaders(name string, h http.Header, secret func(name string) (Secret, error)) error {
	values := map[string]string{}
	for _, rules := range f.Rules {
		for header, value := range rules.match(name) {
			values[header] = value // a pool's header beats the sandbox's
		}
	}
	for header, value := range values {
		if sent := h[header]; HasRandomPlaceholder(value) && (len(sent) != 1 || sent[0] != value) {
			delete(h, header)
			continue
		}
		filled, err := fill(value, func(ref string) (string, error) {
			s, err := secret(ref)
			if err == nil {
				err = s.CheckUse(name, header)
			}
			return s.Value, err
		})
		if err != nil {
			return err
		}
		h[header] = []string{filled}
	}
	return nil
}

// SecretNames returns the names of the secrets that the host needs for the VM. A name can repeat.
func (f *Forwarding) SecretNames() (names []string) {
	if f == nil {
		return nil
	}
	for _, rules := range f.Rules {
		for _, headers := range rules {
			for _, value := range headers {
				names = append(names, Placeholders(value)...)
			}
		}
	}
	if f.Proxy != nil && f.Proxy.Password != "" {
		names = append(names, f.Proxy.Password)
	}
	return names
}

// ProxySelector is the key of a selector that asks for a host that has the egress proxy. No label can have this name.
const ProxySelector = "an egress proxy"

// Suits reports whether the host has all that the selector asks for.
func (r Report) Suits(selector Labels) bool {
	for name, value := range selector {
		if name == ProxySelector && !r.EgressProxy || name != ProxySelector && r.Labels[name] != value {
			return false
		}
	}
	return true
}

// Wish describes a selector that is not empty, to follow "a host that has".
func (l Labels) Wish() string {
	const proxy = "the egress proxy that rules on names need (upgrade warren-hostd)"
	labels := maps.Clone(l)
	switch delete(labels, ProxySelector); len(labels) {
	case 0:
		return proxy
	case len(l):
		return "the labels " + labels.String()
	}
	return "the labels " + labels.String() + " and " + proxy
}
