package registry

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// closedRanges hold clouds' metadata services that are not link-local. No --allow-registry entry opens them.
var closedRanges = []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/8"),
	netip.MustParsePrefix("100.100.100.200/32"),
	netip.MustParsePrefix("168.63.129.16/32"),
	netip.MustParsePrefix("fd00:ec2::/32"),
	netip.MustParsePrefix("fd20:ce::254/128"),
}

// privateRanges are those beside netip.Addr.IsPrivate's that the internet does not route.
var privateRanges = []netip.Prefix{
	netip.MustParsePrefix("100.64.0.0/10"),
	netip.MustParsePrefix("192.0.0.0/24"),
	netip.MustParsePrefix("198.18.0.0/15"),
	netip.MustParsePrefix("240.0.0.0/4"),
	netip.MustParsePrefix("64:ff9b:1::/48"),
	netip.MustParsePrefix("fec0::/10"),
}

// nat64 holds addresses that a gateway translates to the IPv4 address in their last four bytes.
var nat64 = netip.MustParsePrefix("64:ff9b::/96")

var namePattern = regexp.MustCompile(`^(\*\.)?([a-z0-9_-]+\.)*[a-z][a-z0-9_-]*$`)

// Allowed is one entry of --allow-registry: a place that is not public, and that pulls may reach.
type Allowed struct {
	text string
	// An entry has a name, which may begin with "*.", or addresses.
	name      string
	addresses netip.Prefix
	// port is 0 for every port.
	port uint16
}

// ParseAllowed reads a CIDR range, or a name or an IP address with an optional port.
func ParseAllowed(text string) (Allowed, error) {
	a, host, valid := Allowed{text: text}, strings.Trim(text, "[]"), true
	if before, port, err := net.SplitHostPort(text); err == nil {
		n, err := strconv.ParseUint(port, 10, 16)
		host, a.port, valid = before, uint16(n), err == nil && n > 0
	}
	if prefix, err := netip.ParsePrefix(text); err == nil {
		a.addresses = prefix
	} else if ip, err := netip.ParseAddr(host); err == nil {
		a.addresses = netip.PrefixFrom(plainAddress(ip), plainAddress(ip).BitLen())
	} else if a.name = plainName(host); !namePattern.MatchString(a.name) {
		valid = false
	}
	if !valid {
		return a, fmt.Errorf("%q is not a name, an IP address or a CIDR range, such as registry.internal:5000, *.corp.example or 10.0.0.0/8", text)
	}
	return a, nil
}

// String returns what ParseAllowed read.
func (a Allowed) String() string { return a.text }

func (a Allowed) hasPort(port uint16) bool { return a.port == 0 || a.port == port }

func plainName(host string) string { return strings.ToLower(strings.TrimSuffix(host, ".")) }

// plainAddress undoes the ways to write an IPv4 address as an IPv6 one.
func plainAddress(ip netip.Addr) netip.Addr {
	if ip = ip.Unmap().WithZone(""); nat64.Contains(ip) {
		return netip.AddrFrom4([4]byte(ip.AsSlice()[12:]))
	}
	return ip
}

func within(ranges []netip.Prefix, ip netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(ip) })
}

func isLoopbackHost(hostPort string) bool {
	host := (&url.URL{Host: hostPort}).Hostname()
	ip, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && ip.Unmap().IsLoopback()
}

// target is the server that a URL names.
type target struct {
	host string
	port uint16
}

func targetOf(u *url.URL) target {
	fallback := "443"
	if u.Scheme == "http" {
		fallback = "80"
	}
	port, _ := strconv.ParseUint(cmp.Or(u.Port(), fallback), 10, 16) // the dial fails on a bad one
	return target{plainName(u.Hostname()), uint16(port)}
}

func (t target) String() string { return net.JoinHostPort(t.host, strconv.Itoa(int(t.port))) }

// addressRules say which addresses a request may go to.
type addressRules struct {
	allowed []Allowed
	// unscreened allows every private address, as if --allow-registry listed it.
	unscreened bool
	// trusted is for a server that the operator chose, a mirror or a proxy. It needs no entry.
	trusted bool
	// loopback says that the image's own name is on loopback. Without it, an entry for addresses does
	// not open loopback, so that no other registry can lead there.
	loopback bool
}

// allowsName reports whether the target may be reached at any address that is not closed for good.
func (r addressRules) allowsName(t target) bool {
	return r.trusted || slices.ContainsFunc(r.allowed, func(a Allowed) bool {
		domain, wild := strings.CutPrefix(a.name, "*")
		return a.name != "" && a.hasPort(t.port) && (a.name == t.host || wild && strings.HasSuffix(t.host, domain))
	})
}

// check returns ErrAddress unless the target may be reached at ip.
func (r addressRules) check(t target, ip netip.Addr) error {
	ip = plainAddress(ip)
	listed := r.unscreened || slices.ContainsFunc(r.allowed, func(a Allowed) bool { return a.hasPort(t.port) && a.addresses.Contains(ip) })
	unlisted := func(where string) error {
		return refuseAddress("%.200s is %s, and warren-hostd's --allow-registry does not list it", t, where)
	}
	switch {
	case !ip.IsLoopback() && !ip.IsGlobalUnicast() || within(closedRanges, ip):
		return refuseAddress("%s is link-local, reserved or a metadata service", ip)
	case r.allowsName(t), listed && (r.loopback || !ip.IsLoopback()):
		return nil
	case listed:
		return refuseAddress("%.200s is on loopback, and neither the image's name nor a name in warren-hostd's --allow-registry says so", t)
	case ip.IsLoopback():
		return unlisted("on the host's loopback")
	case ip.IsPrivate() || within(privateRanges, ip):
		return unlisted("at a private address")
	}
	// Refuse the host's own public addresses too. A firewall that hides a service from the internet does not hide it from
	// hostd.
	own, err := net.InterfaceAddrs()
	if err != nil {
		return fmt.Errorf("list the host's addresses: %w", err)
	}
	for _, a := range own {
		if prefix, ok := a.(*net.IPNet); ok && prefix.IP.Equal(ip.AsSlice()) {
			return unlisted("at an address of the host itself")
		}
	}
	return nil
}
