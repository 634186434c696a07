package network

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/linux/netns"
	"github.com/warren-vm/warren/hostd/internal/vm/egress"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/dns"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
	"github.com/warren-vm/warren/internal/machine/nsexec"
)

// Namespace is one sandbox's network. It has no name: it lasts until it is closed and no process
// is left in it. It is safe for concurrent use.
type Namespace struct {
	host    *Host
	file    *os.File
	carrier *carrier

	ctx     context.Context // ends on Close
	cancel  context.CancelFunc
	workers sync.WaitGroup
	closing sync.Once

	connsMu sync.Mutex
	conns   map[*guestConn]struct{}

	egressMu    sync.Mutex
	closed      policy.Spans // the host's, as the kernel has it here
	denied      policy.Spans
	deniedKnown bool        // false in an adopted namespace, until it is first set
	route       *route      // nil while the chains are not known
	dns         *dns.Server // nil while the egress proxy answers instead
	// spec is what the egress proxy was last told, and hasProxy says that it may hold the namespace.
	spec     egress.Spec
	hasProxy bool
	logLost  bool // the proxy died while hostd was down
}

// newNamespace returns a namespace that is not set up yet. The caller holds closedMu until it is set up or closed.
func (h *Host) newNamespace() *Namespace {
	n := &Namespace{host: h, closed: h.closed, conns: map[*guestConn]struct{}{}}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	h.namespaces.Store(n, nil)
	return n
}

// Add makes a namespace whose tap only uid can open. No other live namespace on the machine may
// have the same index; whatever is left of an earlier one is disconnected.
func (h *Host) Add(index, uid int) (*Namespace, error) {
	outer, inner, err := h.ends(index)
	if err != nil {
		return nil, err
	}
	if err := deleteLink(vethName(index)); err != nil {
		return nil, err
	}
	h.closedMu.RLock()
	defer h.closedMu.RUnlock()
	n := h.newNamespace()
	n.deniedKnown, n.route = true, &route{}
	err = nsexec.Do(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("unshare: %w", err)
		}
		if n.file, err = netns.Current(); err != nil {
			return err
		}
		// Without a rate limit on ICMP errors, every refused datagram fails at once.
		if err := errors.Join(disableIPv6("default"), sysctl("ipv4/ip_forward", "1"), sysctl("ipv4/icmp_ratemask", "0")); err != nil {
			return err
		}
		if err := h.installNamespaceRules(); err != nil {
			return err
		}
		if err := addTap(uid); err != nil {
			return err
		}
		if err := h.addUplink(index, outer, inner); err != nil {
			return err
		}
		if n.dns, err = dns.Listen(h.cfg.DNS, nil); err != nil {
			return err
		}
		return n.serve()
	})
	if err == nil {
		err = h.connect(index, outer, inner)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("make network namespace %d: %w", index, err), n.Close())
	}
	return n, nil
}

// Adopt takes over the namespace in which process pid runs. It keeps the egress rules, and fails
// if that is not the namespace of index. Call Recall next.
func (h *Host) Adopt(index, pid int) (*Namespace, error) {
	_, inner, err := h.ends(index)
	if err != nil {
		return nil, err
	}
	h.closedMu.RLock()
	defer h.closedMu.RUnlock()
	n := h.newNamespace()
	err = nsexec.Do(func() error {
		file, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
		if err != nil {
			return err
		}
		if err = netns.Enter(file); err == nil {
			err = checkUplink(inner)
		}
		if err != nil {
			return errors.Join(err, file.Close())
		}
		n.file = file
		if err := n.replaceSet(privateSet, h.closed); err != nil {
			return err
		}
		return n.serve()
	})
	if err == nil {
		_, err = h.claim(index)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("adopt network namespace %d: %w", index, err), n.Close())
	}
	return n, nil
}

// serve starts what hostd runs in every namespace. The calling thread is in it.
func (n *Namespace) serve() (err error) {
	if n.carrier, err = openCarrier(); err != nil {
		return err
	}
	n.closeWith(n.carrier.events.Close)
	n.workers.Go(n.carrier.run)
	return n.identify()
}

// closeWith makes Close call f.
func (n *Namespace) closeWith(f func() error) {
	n.workers.Add(1)
	context.AfterFunc(n.ctx, func() {
		defer n.workers.Done()
		_ = f()
	})
}

// Enter moves the calling thread into the namespace. Call it inside nsexec.Do.
func (n *Namespace) Enter() error { return netns.Enter(n.file) }

// inside runs f in the namespace.
func (n *Namespace) inside(f func() error) error { return netns.Visit(n.file, n.host.ns, f) }

// Close resets the connections made by Dial, stops hostd's DNS server and lets go of the namespace. The egress proxy goes on. It does not
// wait for the kernel, which removes the namespace and its links in the background, in batches,
// once the VMM has exited.
func (n *Namespace) Close() (err error) {
	n.closing.Do(func() {
		n.egressMu.Lock() // so that SetEgress starts no worker after this
		n.cancel()
		n.dns.Close()
		n.egressMu.Unlock()
		n.host.namespaces.Delete(n)
		n.resetConns()
		n.workers.Wait()
		if n.file != nil {
			// A closed socket that retransmits to a dead guest would hold the namespace for minutes.
			err = errors.Join(n.inside(func() error { return sysctl("ipv4/tcp_orphan_retries", "1") }), n.file.Close())
		}
	})
	return err
}
