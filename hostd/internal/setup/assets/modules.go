package assets

import (
	"slices"
	"strings"
)

// bootModules are loaded by every boot.
var bootModules = []string{"virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon", "overlay"}

// The modules that a guest can load on demand, as prefixes of their paths under kernel/. They take room in its
// memory, so drivers of hardware that it cannot have are left out, as are rare protocols and file systems.
var (
	keptModules = []string{
		"net/", "fs/", "crypto/", "lib/", "block/", "arch/x86/crypto/", "drivers/md/",
		"drivers/block/brd.", "drivers/block/loop.", "drivers/block/nbd.", "drivers/block/null_blk/", "drivers/block/ublk_drv.",
		"drivers/block/zram/", "drivers/net/bonding/", "drivers/net/dummy.", "drivers/net/geneve.", "drivers/net/ifb.",
		"drivers/net/ipvlan/", "drivers/net/mac", "drivers/net/nlmon.", "drivers/net/team/", "drivers/net/tun.",
		"drivers/net/veth.", "drivers/net/vrf.", "drivers/net/vxlan/", "drivers/net/wireguard/",
	}
	omittedModules = []string{
		"net/ceph/", "net/dccp/", "net/rds/", "net/smc/", "net/sunrpc/xprtrdma/", "net/tipc/", "net/vmw_vsock/",
		"fs/bcachefs/", "fs/ceph/", "fs/efivarfs/", "fs/orangefs/", "fs/pstore/", "fs/smb/server/", "fs/sysv/", "fs/zonefs/",
		"fs/nls/mac-", "drivers/md/bcache/", "drivers/md/dm-vdo/",
	}
)

// onDemand reports whether guests get the module at a path of the kernel's tree.
func onDemand(path string) bool {
	begins := func(prefix string) bool { return strings.HasPrefix(path, "kernel/"+prefix) }
	return slices.ContainsFunc(keptModules, begins) && !slices.ContainsFunc(omittedModules, begins)
}
