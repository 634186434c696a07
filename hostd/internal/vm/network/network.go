// Package network gives each sandbox a network namespace with a way out and no way in.
//
//	guest ── tap ── namespace (NAT, egress rules, DNS) ── veth ── host (NAT, isolation) ── outside
//
// Every guest has the same address. Its namespace translates that to the address of its veth,
// which follows from an index. The rules live in the kernel, and those on names in the egress
// proxy, so they hold while hostd is down.
package network

import (
	"errors"
	"fmt"
	"hash/fnv"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/linux/netns"
	"github.com/warren-vm/warren/hostd/internal/vm/egress"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/dns"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
)

// TapName is the tap device in every namespace.
const TapName = "tap0"

const (
	uplinkName  = "uplink"  // the veth's end in the namespace
	vethPrefix  = "warren-" // the veth's end on the host is this and the index
	tablePrefix = "warren-" // an owner's table on the host is this and its group
)

// DefaultRange holds the addresses of the veths unless Config.Range is set.
var DefaultRange = netip.MustParsePrefix("10.213.0.0/16")

var (
	guestIP   = netip.MustParseAddr(agentapi.GuestIP)
	gatewayIP = netip.MustParseAddr(agentapi.GatewayIP)
)

// Config describes a host's sandbox network.
type Config struct {
	// Range gives each namespace two addresses. It is an IPv4 range from /8 to /30.
	Range netip.Prefix
	// DNS lists the resolvers that answer guests, in order. The default is the host's resolv.conf.
	DNS []netip.AddrPort
	// AllowPrivate opens private ranges to guests. It never opens Range or the host.
	AllowPrivate []netip.Prefix
	// Proxy enforces the rules that the kernel cannot. Without it, such rules are refused.
	Proxy *egress.Client
	// Owner tells this hostd's rules from those of others on the machine. It must be the same after
	// a restart.
	Owner  string
	Logger *slog.Logger
}

// Host is the host's side of the sandbox network. It is safe for concurrent use.
type Host struct {
	cfg     Config
	ns      *os.File
	group   uint32 // the device group of this owner's veths, which its rules match
	private policy.Spans
	flows   uint32 // MaxFlows, except in a test

	// closedMu is held for reading while a namespace is set up, so that it misses no change of closed.
	closedMu sync.RWMutex
	// closed holds private and the host's own addresses.
	closed policy.Spans
	// namespaces has each open *Namespace as a key.
	namespaces sync.Map
}

// Open turns on forwarding for guests and installs the owner's rules, replacing earlier ones atomically.
func Open(cfg Config) (*Host, error) {
	if err := cfg.complete(); err != nil {
		return nil, err
	}
	if err := checkUnused(cfg.Range); err != nil {
		return nil, err
	}
	ns, err := netns.Current()
	if err != nil {
		return nil, fmt.Errorf("open the host's network namespace: %w", err)
	}
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(cfg.Owner))
	h := &Host{
		cfg:   cfg,
		flows: MaxFlows,
		ns:    ns,
		// Never a small number that an administrator would choose, and never negative.
		group:   hash.Sum32()>>2 | 1<<30,
		private: policy.SpansOf(privateRanges...).Minus(policy.SpansOf(cfg.AllowPrivate...)).Plus(policy.SpansOf(cfg.Range)),
	}
	if err = errors.Join(h.installRules(&nftables.Conn{}), h.closeOwnAddresses()); err != nil {
		return nil, errors.Join(err, ns.Close())
	}
	return h, nil
}

func (c *Config) complete() error {
	if c.Owner == "" {
		return errors.New("the sandbox network needs an owner")
	}
	if c.Logger == nil {
		c.Logger = slog.Default()
	}
	if !c.Range.IsValid() {
		c.Range = DefaultRange
	}
	c.Range = c.Range.Masked()
	if !c.Range.Addr().Is4() || c.Range.Bits() < 8 || c.Range.Bits() > 30 {
		return fmt.Errorf("sandbox network %s: want an IPv4 range from /8 to /30", c.Range)
	}
	if !c.Range.Addr().IsGlobalUnicast() || c.Range.Contains(guestIP) {
		return fmt.Errorf("sandbox network %s: loopback, link-local and multicast addresses cannot be routed", c.Range)
	}
	for _, p := range c.AllowPrivate {
		if !p.IsValid() || !p.Addr().Is4() {
			return fmt.Errorf("allowed private range %s: guests have IPv4 only", p)
		}
	}
	if len(c.DNS) == 0 {
		text, err := os.ReadFile("/etc/resolv.conf")
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			return fmt.Errorf("find the host's resolvers: %w", err)
		}
		c.DNS = dns.ParseResolvers(string(text))
	}
	return nil
}

// checkUnused refuses a range whose veths would take over addresses of the host's own networks.
func checkUnused(r netip.Prefix) error {
	addrs, err := netlink.AddrList(nil, netlink.FAMILY_V4)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return fmt.Errorf("list the host's addresses: %w", err)
	}
	for _, a := range addrs {
		p, err := netip.ParsePrefix(a.IPNet.String())
		if err == nil && p.Overlaps(r) && !strings.HasPrefix(a.Label, vethPrefix) {
			return fmt.Errorf("sandbox network %s overlaps %s on %s: choose another with --sandbox-net", r, p, a.Label)
		}
	}
	return nil
}

// Slots returns how many namespaces the range holds. Indexes start at 0.
func (h *Host) Slots() int { return 1 << (31 - h.cfg.Range.Bits()) }

// ends returns the addresses of an index's veth on the host and in the namespace.
func (h *Host) ends(index int) (outer, inner netip.Addr, err error) {
	if index < 0 || index >= h.Slots() {
		return outer, inner, fmt.Errorf("sandbox network %s has room for %d sandboxes: widen --sandbox-net", h.cfg.Range, h.Slots())
	}
	outer = policy.AddrOf(policy.NumberOf(h.cfg.Range.Addr()) + 2*uint64(index))
	return outer, outer.Next(), nil
}

func vethName(index int) string { return vethPrefix + strconv.Itoa(index) }

// Teardown disconnects the owner's remaining namespaces and removes its rules and its forwarding.
func (h *Host) Teardown() error {
	// In this order, no guest is ever connected without rules.
	if err := deleteLinkGroup(h.group); err != nil {
		return err
	}
	if err := h.stopForwarding(); err != nil {
		return err
	}
	return h.removeRules()
}

// sysctl sets a file under /proc/sys/net, in the calling thread's namespace.
func sysctl(name, value string) error {
	if err := os.WriteFile("/proc/sys/net/"+name, []byte(value), 0o600); err != nil {
		return fmt.Errorf("set a network option: %w", err)
	}
	return nil
}

func ipNet(a netip.Addr, bits int) *net.IPNet {
	return &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(bits, 32)}
}
