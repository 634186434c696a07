package network

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"

	"github.com/warren-vm/warren/hostd/internal/vm/egress"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/dns"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// route is how a namespace's chains treat what the guest sends out.
type route struct {
	// proxied gives all TCP to the egress proxy. The others narrow what the kernel still forwards.
	proxied, noQUIC, onlyDNS bool
}

func routeFor(e hostrpc.Egress) route {
	r := route{proxied: e.NeedsProxy()}
	if f := e.Forwarding; f != nil {
		r.noQUIC, r.onlyDNS = len(f.Rules) > 0, f.Proxy != nil
	}
	return r
}

// SetSandbox names the sandbox whose secrets the egress proxy asks for. Call it before SetEgress or Recall.
func (n *Namespace) SetSandbox(id string) {
	n.egressMu.Lock()
	defer n.egressMu.Unlock()
	n.spec.Sandbox = id
}

// SetEgress replaces the namespace's egress rules, for established flows too. With rules that need no proxy, a call that
// changes nothing costs nothing.
func (n *Namespace) SetEgress(e hostrpc.Egress) error {
	p, err := policy.Parse(e)
	if err != nil {
		return err
	}
	n.egressMu.Lock()
	defer n.egressMu.Unlock()
	if n.ctx.Err() != nil {
		return net.ErrClosed
	}
	// In these orders, hostd's DNS server, which refuses no name, is never open to a guest that may look up only some.
	if e.NeedsProxy() {
		if err := n.tellProxy(e); err != nil {
			return err
		}
		n.dns.Close()
		n.dns = nil
		return n.enforce(p.Denied(), routeFor(e))
	}
	if err := n.enforce(p.Denied(), route{}); err != nil {
		return err
	}
	if err := n.serveDNS(); err != nil || !n.spec.Egress.NeedsProxy() {
		return err
	}
	return n.tellProxy(e)
}

// Recall tells an adopted namespace the rules that it was given last, or nil if they needed no proxy. The
// kernel holds those by itself.
func (n *Namespace) Recall(e *hostrpc.Egress) error {
	if e != nil {
		n.egressMu.Lock()
		n.logLost = n.host.cfg.Proxy != nil && !n.host.cfg.Proxy.Inherited(n.spec.ID)
		n.egressMu.Unlock()
		return n.SetEgress(*e)
	}
	n.egressMu.Lock()
	defer n.egressMu.Unlock()
	n.route = &route{}
	if err := n.serveDNS(); err != nil || n.host.cfg.Proxy == nil || !n.host.cfg.Proxy.Inherited(n.spec.ID) {
		return err
	}
	return n.tellProxy(hostrpc.Egress{}) // which keeps the log of earlier rules
}

// enforce changes the kernel's rules in one step. The caller holds egressMu.
func (n *Namespace) enforce(denied policy.Spans, r route) (err error) {
	switch {
	case n.route == nil || *n.route != r:
		err = n.inside(func() error {
			return n.change(func(b *batch) {
				b.replaceSet(deniedSet, denied)
				n.host.replaceNamespaceChains(b, r)
			})
		})
		if r.proxied && errors.Is(err, os.ErrNotExist) { // the kernel's word for an expression that it does not know
			err = fmt.Errorf("%w; `warren doctor` says whether the host's kernel lacks %s", err, ProxyModule)
		}
	case !n.deniedKnown || !slices.Equal(denied, n.denied):
		err = n.inside(func() error { return n.replaceSet(deniedSet, denied) })
	}
	if n.route, n.denied, n.deniedKnown = &r, denied, err == nil; err != nil {
		n.route = nil
	}
	return err
}

// serveDNS starts hostd's own DNS server, unless it runs. The caller holds egressMu.
func (n *Namespace) serveDNS() error {
	if n.dns != nil {
		return nil
	}
	return n.inside(func() (err error) { n.dns, err = dns.Listen(n.host.cfg.DNS, nil); return err })
}

// tellProxy gives the egress proxy the rules. The caller holds egressMu.
func (n *Namespace) tellProxy(e hostrpc.Egress) error {
	if n.host.cfg.Proxy == nil {
		return errors.New("these egress rules need a proxy, and the host has none")
	}
	spec := n.spec
	spec.Namespace = fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), n.file.Fd())
	spec.Egress, spec.Closed, spec.Resolvers = e, n.closed, n.host.cfg.DNS
	n.hasProxy = true
	if err := n.host.cfg.Proxy.Set(spec); err != nil {
		return err
	}
	n.spec = spec
	return nil
}

// Remove is Close for a guest that has ended. It also takes the namespace from the egress proxy.
func (n *Namespace) Remove() error {
	n.egressMu.Lock()
	if n.cancel(); n.hasProxy {
		n.host.cfg.Proxy.Remove(n.spec.ID)
		n.hasProxy = false
	}
	n.egressMu.Unlock()
	return n.Close()
}

// identify follows the opening of the namespace's file.
func (n *Namespace) identify() (err error) {
	n.spec.ID, err = egress.IDOf(n.file)
	return err
}
