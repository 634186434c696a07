package network

import (
	"errors"
	"fmt"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/machine/nsexec"
)

// The kernel loads these modules when a rule first needs them, unless it lacks them or may load none.
const (
	// Modules are those that every sandbox needs.
	Modules = "nf_tables nft_chain_nat nft_connlimit nft_ct nft_fib_ipv4 nft_limit nft_masq nft_reject_ipv4"
	// ProxyModule gives a guest's connections to the egress proxy.
	ProxyModule = "nft_redir"
)

// ErrNoRedirect means that the kernel takes every rule but the one that the egress proxy needs.
var ErrNoRedirect = errors.New("the kernel cannot redirect connections to the egress proxy, which needs the module " + ProxyModule)

// TryRules gives the kernel the rules of a host and of a sandbox, in a new namespace that ends with the call.
func TryRules() error {
	h := &Host{cfg: Config{Range: DefaultRange}, flows: MaxFlows}
	return nsexec.Do(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("make a network namespace: %w", err)
		}
		if err := h.installRules(&nftables.Conn{}); err != nil {
			return err
		}
		if err := h.installNamespaceRules(); err != nil {
			return err
		}
		b := newBatch(namespaceTable)
		h.replaceNamespaceChains(b, route{proxied: true})
		if err := b.commit(); err != nil {
			return fmt.Errorf("%w: %w", ErrNoRedirect, err)
		}
		return nil
	})
}
