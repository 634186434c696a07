package hostcheck

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/vm/network"
)

// SysctlDir holds the kernel's settings.
const SysctlDir = "/proc/sys"

// Limit is a setting of the whole machine that hostd raises when it starts.
type Limit struct {
	// Name is as sysctl spells it.
	Name  string
	Least int64
	// Harm says what happens if the setting is lower.
	Harm string
}

// Limits returns what a host needs that runs so many sandboxes on the VMM.
func Limits(vmm string, maxSandboxes int) []Limit {
	const (
		hostFlows = 1 << 18 // the kernel's own default, kept for the host's connections
		mostFlows = 1 << 28 // all that 32,768 guests can have, and a table of 512 MiB

		largestGuestBytes = 1 << 40  // the API's limit
		holeBytes         = 16 << 10 // the unit of a guest's free page reports
		otherMappings     = 1 << 16
	)
	flows := min(int64(maxSandboxes), mostFlows/network.MaxFlows)*network.MaxFlows + hostFlows
	const drops = "busy guests can make the host drop connections"
	limits := []Limit{
		// All namespaces share one hash table, and the kernel drops a flow whose bucket holds 50 entries.
		// A flow has two entries on the host and two in its sandbox's namespace, so this makes 16 at most
		// on average. A larger table would slow the removal of each namespace, which walks all of it.
		{"net.netfilter.nf_conntrack_buckets", flows / 4, drops},
		{"net.netfilter.nf_conntrack_max", flows, drops},
	}
	if vmm == "firecracker" {
		// Firecracker maps each range that a restored guest frees anew. At worst, holes and used ranges alternate.
		limits = append(limits, Limit{"vm.max_map_count", largestGuestBytes/holeBytes + otherMappings, "a guest with fragmented memory can crash its VMM"})
	}
	return limits
}

// Path returns the setting's file in dir, which is SysctlDir except in tests.
func (l Limit) Path(dir string) string {
	return filepath.Join(dir, strings.ReplaceAll(l.Name, ".", "/"))
}

// Read returns the setting, and whether it suffices. 0 stands for no limit.
func (l Limit) Read(dir string) (value int64, enough bool, err error) {
	text, err := os.ReadFile(l.Path(dir))
	if err == nil {
		value, err = strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	}
	return value, err == nil && (value == 0 || value >= l.Least), err
}

// Writable returns why this process cannot change the setting. The kernel shows the limits of
// connection tracking as read-only outside the machine's first network namespace.
func (l Limit) Writable(dir string) error {
	info, err := os.Stat(l.Path(dir))
	if err != nil {
		return err
	}
	if info.Mode()&0o200 == 0 {
		return errors.New("it is read-only in this network namespace")
	}
	return unix.Access(l.Path(dir), unix.W_OK)
}

// Fix is what an administrator can do where hostd cannot.
func (l Limit) Fix() string {
	return fmt.Sprintf("on the machine itself: sudo sysctl -w %s=%d", l.Name, l.Least)
}

func checkLimit(dir string, l Limit) Result {
	value, enough, err := l.Read(dir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return Result{l.Name, OK, fmt.Sprintf("its module is not loaded yet; hostd raises it to %d when it starts", l.Least), ""}
	case err != nil:
		return Result{l.Name, Warn, err.Error(), l.Fix()}
	case enough:
		return Result{l.Name, OK, strconv.FormatInt(value, 10), ""}
	}
	if err := l.Writable(dir); err != nil {
		return Result{l.Name, Warn, fmt.Sprintf("%d, so %s; hostd cannot raise it: %v", value, l.Harm, err), l.Fix()}
	}
	return Result{l.Name, OK, fmt.Sprintf("%d; hostd raises it to %d when it starts", value, l.Least), ""}
}
