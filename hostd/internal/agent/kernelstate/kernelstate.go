// Package kernelstate describes what a guest holds outside its disks and its processes, so that a build
// can tell whether a step has left something that a boot would undo.
//
// What cannot be read counts as empty, since each kernel lacks some of it. Counters are left out.
package kernelstate

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agent/boot"
)

var parts = map[string]func(io.Writer){
	"mounts":          func(w io.Writer) { contents(w, "/proc/self/mountinfo"); columns(w, "/proc/swaps", 0) },
	"kernel settings": settings,
	"kernel modules":  func(w io.Writer) { columns(w, "/proc/modules", 0) },
	"files in /dev":   devices,
	"the network":     network,
	"cgroups":         cgroups,
	"IPC objects":     func(w io.Writer) { contents(w, "/proc/sysvipc/*"); messageQueues(w) },
	"keys":            keys,
	// A boot shows the kernel's modules in /lib/modules only if the image has /lib.
	"/lib": func(w io.Writer) { fmt.Fprintln(w, unix.Access("/lib/.", unix.F_OK)) },
}

// fileParts are those that can change when files and directories are made, and no program runs.
var fileParts = []string{"files in /dev", "cgroups", "/lib"}

// Read returns a digest of each part of the state, under a name that suits a build's log. With filesOnly it
// reads only what making files can change, which is much quicker.
func Read(filesOnly bool) map[string]string {
	digests := map[string]string{}
	for name, describe := range parts {
		if filesOnly && !slices.Contains(fileParts, name) {
			continue
		}
		hash := sha256.New()
		describe(hash)
		digests[name] = hex.EncodeToString(hash.Sum(nil))
	}
	return digests
}

// read is os.ReadFile with half the system calls, which matters for a thousand settings.
func read(path string) (text []byte) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(fd)
	var buf [4096]byte
	for {
		n, _ := unix.Read(fd, buf[:])
		if n <= 0 {
			return text
		}
		text = append(text, buf[:n]...)
	}
}

func glob(patterns ...string) (paths []string) {
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(pattern) // the patterns are valid
		paths = append(paths, matches...)
	}
	return paths
}

func contents(w io.Writer, patterns ...string) {
	for _, path := range glob(patterns...) {
		fmt.Fprintf(w, "%s %s\n", path, read(path))
	}
}

func columns(w io.Writer, path string, column int) {
	for line := range strings.Lines(string(read(path))) {
		if fields := strings.Fields(line); len(fields) > column {
			fmt.Fprintln(w, fields[column])
		}
	}
}

func walk(root string, visit func(path string, entry fs.DirEntry)) {
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil {
			visit(path, entry)
		}
		return nil
	})
}

// notSettings are writable files that Read skips: they change by themselves, or do work when they are read.
var notSettings = []string{"/proc/sys/kernel/ns_last_pid", "/proc/sys/vm/stat_refresh"}

func settings(w io.Writer) {
	for _, root := range glob("/proc/sys", "/sys/kernel/mm", "/sys/module/*/parameters", "/sys/block/vd*/queue") {
		walk(root, func(path string, entry fs.DirEntry) {
			var st unix.Stat_t
			if entry.Type().IsRegular() && unix.Lstat(path, &st) == nil && st.Mode&0o600 == 0o600 && !slices.Contains(notSettings, path) {
				fmt.Fprintf(w, "%s %s\n", path, read(path))
			}
		})
	}
	contents(w, "/sys/devices/system/cpu/online", "/sys/devices/system/clocksource/*/current_clocksource", "/proc/1/limits", "/proc/1/oom_score_adj")
}

// devices describes the files under /dev, including /dev/shm.
func devices(w io.Writer) {
	walk("/dev", func(path string, _ fs.DirEntry) { describeFile(w, path) })
	contents(w, "/sys/block/loop*/loop/backing_file")
}

func describeFile(w io.Writer, path string) {
	var st unix.Stat_t
	if unix.Lstat(path, &st) != nil {
		return
	}
	if fmt.Fprintln(w, path, st.Ino, st.Mode, st.Uid, st.Gid, st.Rdev); st.Mode&unix.S_IFMT == unix.S_IFREG {
		fmt.Fprintln(w, st.Size, st.Ctim)
	}
}

// messageQueues lists POSIX queues through a mount that is attached nowhere.
func messageQueues(w io.Writer) {
	config, err := unix.Fsopen("mqueue", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return
	}
	defer unix.Close(config)
	if unix.FsconfigCreate(config) != nil {
		return
	}
	root, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(root)
	for _, path := range glob(fmt.Sprint("/proc/self/fd/", root, "/*")) {
		fmt.Fprintln(w, filepath.Base(path))
	}
}

// keys lists the kernel's keys. It skips keyrings, which the kernel makes for any user who logs in.
func keys(w io.Writer) {
	const kind = 7
	for line := range strings.Lines(string(read("/proc/keys"))) {
		if fields := strings.Fields(line); len(fields) > kind && fields[kind] != "keyring" {
			fmt.Fprintln(w, fields[0])
		}
	}
}

// cgroups lists the cgroups, except the numbered ones that the agent makes for commands.
func cgroups(w io.Writer) {
	const root = "/sys/fs/cgroup"
	walk(root, func(path string, entry fs.DirEntry) {
		if entry.IsDir() && strings.Trim(entry.Name(), "0123456789") != "" {
			fmt.Fprintln(w, path)
			contents(w, path+"/cgroup.subtree_control", path+"/*.max", path+"/*.high", path+"/*.low", path+"/*.min", path+"/*.weight")
		}
	})
}

func network(w io.Writer) {
	links, _ := netlink.LinkList()
	for _, link := range links {
		a := link.Attrs()
		fmt.Fprintln(w, a.Index, a.Name, a.MTU, a.TxQLen, a.HardwareAddr, a.MasterIndex, a.RawFlags&(unix.IFF_UP|unix.IFF_PROMISC|unix.IFF_NOARP))
	}
	addresses, _ := netlink.AddrList(nil, netlink.FAMILY_ALL)
	routes, _ := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{}, netlink.RT_FILTER_TABLE) // of all tables
	rules, _ := netlink.RuleList(netlink.FAMILY_ALL)
	fmt.Fprintln(w, addresses, routes, rules)
	neighbours, _ := netlink.NeighList(0, netlink.FAMILY_ALL)
	for _, n := range neighbours {
		if n.State&netlink.NUD_PERMANENT != 0 {
			fmt.Fprintln(w, n.IP, n.HardwareAddr)
		}
	}
	queues, _ := netlink.QdiscList(nil)
	for _, q := range queues {
		fmt.Fprintln(w, q.Type(), q.Attrs().LinkIndex, q.Attrs().Handle, q.Attrs().Parent)
	}
	contents(w, "/proc/net/ip*_tables_names") // the older iptables makes a table on its first use
	if boot.HasModules() && unix.Access("/sys/module/nf_tables", unix.F_OK) != nil {
		return // asking would load the module
	}
	// Every change to nftables raises its generation.
	req := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETGEN, 0)
	req.AddData(&nl.Nfgenmsg{})
	const generationEnd = 12 // the reply goes on to name the thread that asked
	if replies, _ := req.Execute(unix.NETLINK_NETFILTER, 0); len(replies) > 0 && len(replies[0]) >= generationEnd {
		fmt.Fprintf(w, "%x\n", replies[0][:generationEnd])
	}
}
