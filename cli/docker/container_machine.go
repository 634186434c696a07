package docker

import (
	"cmp"
	"fmt"
	"net/netip"
	"path"
	"reflect"
	"strconv"
	"strings"

	"github.com/docker/go-units"
	"github.com/moby/moby/api/types/mount"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// This file turns a container's options into the size and the setup of its VM.

const (
	mebibyte     = 1 << 20
	minMemoryMiB = 128
	// defaultCPUPeriod is in microseconds.
	defaultCPUPeriod = 100_000
	maxHostnameBytes = 64
	// guestResolver is the DNS server that every guest has.
	guestResolver = "169.254.77.1"
)

func divideUp(n, by int64) int { return int((n-1)/by + 1) }

// setSize sizes the VM by the container's limits. The cluster checks the upper bounds.
func (n *creation) setSize() error {
	h := &n.Host
	if h.Memory < 0 || h.NanoCPUs < 0 || h.CPUPeriod < 0 || h.CPUCount < 0 {
		return engine.Invalid("a limit on memory or CPUs is negative")
	}
	if h.Memory > 0 {
		if n.sandbox.MemoryMB = max(minMemoryMiB, divideUp(h.Memory, mebibyte)); h.Memory < minMemoryMiB*mebibyte {
			n.warn("The container has %d MiB of memory, which is the least that a VM can have.", minMemoryMiB)
		}
	}
	if h.MemorySwap > h.Memory {
		n.warn("The container has no swap, whatever --memory-swap says.")
	}

	// The tightest of the limits on CPUs holds.
	limit := func(share, whole int64) {
		if share <= 0 {
			return
		}
		count := divideUp(share, whole)
		if n.sandbox.CPUCount = min(count, cmp.Or(n.sandbox.CPUCount, count)); share%whole != 0 {
			n.warn("A VM has whole CPUs, so the limit of %g is rounded up to %d.", float64(share)/float64(whole), count)
		}
	}
	inSet, err := countCPUs(h.CpusetCpus)
	if err != nil {
		return err
	}
	limit(h.NanoCPUs, 1e9)
	limit(h.CPUQuota, cmp.Or(h.CPUPeriod, defaultCPUPeriod))
	limit(h.CPUCount, 1)
	limit(inSet, 1)

	for name, value := range h.StorageOpt {
		size, err := units.RAMInBytes(value)
		if name != "size" || err != nil || size <= 0 {
			return engine.Unsupported(fmt.Sprintf("the storage option %.100s=%.100s (--storage-opt)", name, value), "Give a size, such as size=20G.")
		}
		n.sandbox.DiskMB = divideUp(size, mebibyte)
	}
	return nil
}

// countCPUs counts the CPUs in a list such as "0-2,5".
func countCPUs(list string) (int64, error) {
	if list == "" {
		return 0, nil
	}
	cpus := map[uint64]bool{}
	for part := range strings.SplitSeq(list, ",") {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, badFirst := strconv.ParseUint(from, 10, 13)
		last, badLast := strconv.ParseUint(to, 10, 13)
		if badFirst != nil || badLast != nil || last < first {
			return 0, engine.Invalid("invalid value %.100q for cpuset cpus", list)
		}
		for cpu := first; cpu <= last; cpu++ {
			cpus[cpu] = true
		}
	}
	return int64(len(cpus)), nil
}

// setup returns what each start of the container changes in its guest, or nil.
func (s *spec) setup() (*envd.MachineSetup, error) {
	h := &s.Host
	setup := envd.MachineSetup{Hostname: s.Config.Hostname, Sysctls: h.Sysctls, Resolver: s.resolver()}
	if len(setup.Hostname) > maxHostnameBytes || strings.ContainsAny(setup.Hostname, " \t\n") {
		return nil, engine.Invalid("the host name %.100q has white space, or more than %d bytes", setup.Hostname, maxHostnameBytes)
	}
	if domain := s.Config.Domainname; domain != "" {
		setup.Sysctls = overlay(map[string]string{"kernel.domainname": domain}, h.Sysctls)
	}
	for _, entry := range h.ExtraHosts {
		name, address, _ := strings.Cut(entry, ":")
		if address == "host-gateway" {
			return nil, engine.Unsupported("reaching your machine from a container (--add-host "+entry+")", "Give the address of a server that the cluster can reach.")
		}
		if _, err := netip.ParseAddr(address); err != nil || name == "" {
			return nil, engine.Invalid("invalid extra host %.300q: it must be NAME:ADDRESS", entry)
		}
		setup.Hosts = append(setup.Hosts, address+"\t"+name)
	}
	var err error
	if setup.Tmpfs, err = s.tmpfs(); err != nil || reflect.ValueOf(setup).IsZero() {
		return nil, err
	}
	return &setup, nil
}

// resolver returns the container's resolv.conf, or nothing if that is the guest's own.
func (s *spec) resolver() (text string) {
	h := &s.Host
	for _, server := range h.DNS {
		text += "nameserver " + server.String() + "\n"
	}
	if text == "" && len(h.DNSSearch)+len(h.DNSOptions) > 0 {
		text = "nameserver " + guestResolver + "\n"
	}
	if len(h.DNSSearch) > 0 {
		text += "search " + strings.Join(h.DNSSearch, " ") + "\n"
	}
	if len(h.DNSOptions) > 0 {
		text += "options " + strings.Join(h.DNSOptions, " ") + "\n"
	}
	return text
}

// tmpfs returns the options of each file system in memory, by its path.
func (s *spec) tmpfs() (map[string]string, error) {
	const defaults = "noexec,nosuid,nodev," // as in Docker; later options win
	all := map[string]string{}
	if size := s.Host.ShmSize; size < 0 {
		return nil, engine.Invalid("SHM size can not be less than 0")
	} else if size > 0 {
		all["/dev/shm"] = fmt.Sprintf("%smode=1777,size=%d", defaults, size)
	}
	for dir, options := range s.Host.Tmpfs {
		all[dir] = defaults + options
	}
	for _, m := range s.Host.Mounts {
		if m.Type == mount.TypeTmpfs {
			all[m.Target] = defaults + tmpfsOptions(m)
		}
	}
	for dir := range all {
		if !path.IsAbs(dir) || path.Clean(dir) == "/" {
			return nil, engine.Invalid("invalid mount path: '%.300s' must be absolute, and not the root", dir)
		}
	}
	if len(all) == 0 {
		return nil, nil
	}
	return all, nil
}

func tmpfsOptions(m mount.Mount) string {
	var options []string
	if m.ReadOnly {
		options = append(options, "ro")
	}
	if o := m.TmpfsOptions; o != nil {
		if o.SizeBytes > 0 {
			options = append(options, fmt.Sprint("size=", o.SizeBytes))
		}
		if o.Mode != 0 {
			options = append(options, fmt.Sprintf("mode=%o", uint32(o.Mode)))
		}
		for _, option := range o.Options {
			options = append(options, strings.Join(option, "="))
		}
	}
	return strings.Join(options, ",")
}
