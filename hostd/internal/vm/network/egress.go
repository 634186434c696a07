package network

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// maxGrants bounds the addresses that lookups hold open. The one looked up longest ago goes first.
const maxGrants = 1024

// maxOpenRate bounds the lookups that open new addresses each second, since each rewrites the set.
const maxOpenRate = 50

var errOpensTooFast = errors.New("the guest opens new addresses too fast")

// SetEgress replaces the namespace's egress rules atomically, for established flows too. An address
// that a lookup opened stays open if its domain is still allowed. A call that changes nothing costs
// nothing.
func (n *Namespace) SetEgress(e hostrpc.Egress) error {
	p, err := parsePolicy(e)
	if err != nil {
		return err
	}
	n.egressMu.Lock()
	defer n.egressMu.Unlock()
	defer n.markRecalled()
	kept := slices.DeleteFunc(slices.Clone(n.grants), func(g grant) bool { return !p.allows(g.domain) })
	return n.enforce(p, kept, nil)
}

// Recall tells an adopted namespace the rules that it was given last, or nil if they named no
// domain. Lookups wait for it. Addresses that earlier lookups opened stay open until SetEgress.
func (n *Namespace) Recall(e *hostrpc.Egress) (err error) {
	n.egressMu.Lock()
	defer n.egressMu.Unlock()
	if e != nil {
		var p policy
		if p, err = parsePolicy(*e); err != nil {
			return err
		}
		if err = n.inside(func() (err error) { n.denied, err = readSet(deniedSet); return err }); err != nil {
			return err
		}
		n.policy, n.inherited, n.deniedKnown = p, p.denied(nil).minus(n.denied), true
	}
	n.markRecalled()
	return nil
}

// enforce writes the rules that follow from the arguments to the kernel. The caller holds egressMu.
func (n *Namespace) enforce(p policy, grants []grant, inherited spans) error {
	if n.ctx.Err() != nil {
		return net.ErrClosed
	}
	if denied := p.denied(grants).minus(inherited); !n.deniedKnown || !slices.Equal(denied, n.denied) {
		err := n.inside(func() error { return n.replaceSet(deniedSet, denied) })
		if n.denied, n.deniedKnown = denied, err == nil; err != nil {
			return err
		}
	}
	n.policy, n.grants, n.inherited = p, grants, inherited
	return nil
}

// mayLookUp reports whether the rules let the guest ask about a name.
func (n *Namespace) mayLookUp(name string) bool {
	select {
	case <-n.recalled.Done():
	case <-n.ctx.Done():
		return false
	}
	n.egressMu.Lock()
	defer n.egressMu.Unlock()
	return n.policy.resolves(name)
}

// open lets the guest reach the addresses of a name, if a rule allows its domain.
func (n *Namespace) open(name string, addresses []netip.Addr) error {
	n.egressMu.Lock()
	defer n.egressMu.Unlock()
	fresh := n.policy.grantsFor(name, addresses[:min(len(addresses), maxGrants/8)])
	if len(fresh) == 0 {
		return nil
	}
	grants := append(slices.DeleteFunc(slices.Clone(n.grants), func(g grant) bool { return slices.Contains(fresh, g) }), fresh...)
	if len(grants) == len(n.grants) && n.deniedKnown {
		n.grants = grants // all were open
		return nil
	}
	if time.Since(n.opensSince) >= time.Second {
		n.opensSince, n.opens = time.Now(), 0
	}
	if n.opens++; n.opens > maxOpenRate {
		return errOpensTooFast
	}
	return n.enforce(n.policy, grants[max(0, len(grants)-maxGrants):], n.inherited)
}

// readSet returns a set of the calling thread's namespace.
func readSet(name string) (spans, error) {
	b := newBatch(namespaceTable)
	elements, err := b.conn.GetSetElements(b.set(name))
	if err != nil {
		return nil, fmt.Errorf("read the %s addresses: %w", name, err)
	}
	slices.SortFunc(elements, func(a, b nftables.SetElement) int { return slices.Compare(a.Key, b.Key) })
	var members spans
	for _, e := range elements {
		addr, _ := netip.AddrFromSlice(e.Key)
		switch {
		case !addr.Is4():
			return nil, errors.New("an address set holds something else")
		case !e.IntervalEnd:
			members = append(members, span{numberOf(addr), addressCount})
		case len(members) > 0:
			members[len(members)-1].end = numberOf(addr)
		}
	}
	return members, nil
}
