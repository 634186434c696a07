package hostcheck

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/google/nftables"

	"github.com/warren-vm/warren/hostd/internal/vm/network"
)

func checkNftables() Result { return judgeNftables(network.TryRules()) }

func judgeNftables(err error) Result {
	switch {
	case err == nil:
		return Result{"nftables", OK, "the kernel takes Warren's rules", ""}
	case errors.Is(err, os.ErrPermission):
		return Result{"nftables", Warn, "not allowed to try the rules", "use sudo; in a container, add the capabilities NET_ADMIN and SYS_ADMIN"}
	}
	// The kernel answers once for each rule that depends on the one that it refused.
	detail, _, _ := strings.Cut(err.Error(), "\n")
	if errors.Is(err, network.ErrNoRedirect) {
		return Result{"nftables", Warn, detail + "; sandboxes with rules on domains, header rules or a SOCKS5 proxy cannot start", "sudo modprobe " + network.ProxyModule}
	}
	return Result{"nftables", Fail, detail, "sudo modprobe -a " + network.Modules}
}

// checkForwarding finds other programs' chains that drop forwarded packets by default, as Docker's
// and ufw's do. A packet must pass every chain, so Warren's own rules cannot overrule them.
func checkForwarding() Result {
	chains, err := new(nftables.Conn).ListChains()
	if err != nil {
		return Result{"forwarding", Warn, "cannot read the firewall: " + err.Error(), "mend nftables first"}
	}
	legacy, _ := os.ReadFile("/proc/net/ip_tables_names") // absent without the old iptables
	return judgeForwarding(chains, strings.Contains(string(legacy), "filter"))
}

func judgeForwarding(chains []*nftables.Chain, legacyFilter bool) Result {
	const fix = "accept forwarded traffic from and to the interfaces warren-*, for example: " +
		"sudo iptables -I FORWARD -i warren-+ -j ACCEPT && sudo iptables -I FORWARD -o warren-+ -j ACCEPT"
	var dropping []string
	for _, c := range chains {
		ipv4 := c.Table.Family == nftables.TableFamilyIPv4 || c.Table.Family == nftables.TableFamilyINet
		if ipv4 && c.Hooknum != nil && *c.Hooknum == *nftables.ChainHookForward &&
			c.Policy != nil && *c.Policy == nftables.ChainPolicyDrop && !strings.HasPrefix(c.Table.Name, "warren") {
			dropping = append(dropping, fmt.Sprintf("chain %s of table %s", c.Name, c.Table.Name))
		}
	}
	switch {
	case len(dropping) > 0:
		return Result{"forwarding", Warn, "forwarded packets are dropped by default in " + strings.Join(dropping, " and ") +
			"; unless a rule there accepts theirs, sandboxes cannot reach the internet", fix}
	case legacyFilter:
		return Result{"forwarding", Warn, "legacy iptables is in use, and its FORWARD policy was not read",
			"if `sudo iptables-legacy -S FORWARD` shows DROP, " + fix}
	}
	return Result{"forwarding", OK, "no other firewall drops forwarded packets by default", ""}
}
