// Package lease freezes VMs whose leases have lapsed.
//
// hostd renews leases, and both hostd and the storage server enforce them, so a VM is frozen even
// when hostd is dead or stuck. They share a directory with an empty file for each leased VM, named
// for its slot. The file's modification time is the expiry, as an Instant. Like VMs, the files mean
// nothing after a reboot.
package lease

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/internal/await"
)

// checkInterval is the longest that a new lease goes unnoticed. Known ones are enforced on time.
const checkInterval = 500 * time.Millisecond

// Instant is a time since the host booted. It runs on through a suspend, cannot be set, and is the
// same in every process.
type Instant = time.Duration

// Now returns the present instant.
func Now() Instant {
	var ts unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &ts) // every supported kernel has this clock
	return time.Duration(ts.Nano())
}

// Table holds the leases of the host whose data directory it names.
type Table string

func (t Table) dir() string { return filepath.Join(string(t), "leases-v1") }

func (t Table) path(slot string) string { return filepath.Join(t.dir(), slot) }

func (t Table) signal(slot string, sig unix.Signal) error {
	return vmm.Signal(filepath.Join(string(t), vmm.JailsDir, slot), sig)
}

// Expiry returns the end of the slot's lease, if it has one.
func (t Table) Expiry(slot string) (Instant, bool) {
	info, err := os.Stat(t.path(slot))
	if err != nil {
		return 0, false
	}
	return time.Duration(info.ModTime().UnixNano()), true
}

func (t Table) lapsed(slot string) bool {
	expiry, ok := t.Expiry(slot)
	return ok && expiry <= Now()
}

// Extend gives the slot a lease that ends at expiry, which is in the future. If the one before has
// lapsed, it thaws the VM and says so. Calls for one slot must not overlap.
func (t Table) Extend(slot string, expiry Instant) (thawed bool, err error) {
	before, had := t.Expiry(slot)
	if !had {
		if err := errors.Join(os.MkdirAll(t.dir(), 0o700), os.WriteFile(t.path(slot), nil, 0o600)); err != nil {
			return false, err
		}
	}
	if err := os.Chtimes(t.path(slot), time.Time{}, time.Unix(0, int64(expiry))); err != nil {
		return false, err
	}
	return t.thaw(slot, before, had)
}

// Release ends the need for a lease, and thaws the VM as Extend does.
func (t Table) Release(slot string) (thawed bool, err error) {
	before, had := t.Expiry(slot)
	if err := os.Remove(t.path(slot)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false, err
	}
	return t.thaw(slot, before, had)
}

func (t Table) thaw(slot string, before Instant, had bool) (bool, error) {
	if !had || before > Now() {
		return false, nil
	}
	if err := t.signal(slot, unix.SIGCONT); !errors.Is(err, vmm.ErrGone) {
		return true, err
	}
	return false, nil
}

// Enforce freezes each VM as its lease lapses, until ctx ends. Any number of processes may run it.
func (t Table) Enforce(ctx context.Context, logger *slog.Logger) {
	for frozen := map[string]bool{}; ; {
		wait, still := checkInterval, map[string]bool{}
		entries, _ := os.ReadDir(t.dir()) // absent until the first lease
		for _, e := range entries {
			slot := e.Name()
			switch expiry, ok := t.Expiry(slot); {
			case !ok:
			case expiry > Now():
				wait = min(wait, expiry-Now())
			default:
				var err error
				if still[slot], err = t.freeze(slot); err != nil {
					logger.Error("cannot freeze a VM whose lease has lapsed", "slot", slot, "error", err)
				} else if still[slot] && !frozen[slot] {
					logger.Warn("froze a VM whose lease has lapsed", "slot", slot)
				}
			}
		}
		frozen = still
		if !await.Sleep(ctx, wait) {
			return
		}
	}
}

// freeze stops the slot's VMM, or drops the lease if there is none any more.
func (t Table) freeze(slot string) (frozen bool, _ error) {
	switch err := t.signal(slot, unix.SIGSTOP); {
	case errors.Is(err, vmm.ErrGone):
		_ = os.Remove(t.path(slot)) // another enforcer may have been first
		return false, nil
	case err != nil:
		return false, err
	case t.lapsed(slot):
		return true, nil
	}
	// The lease was renewed meanwhile, and the renewal's SIGCONT may have come before this SIGSTOP.
	return false, t.signal(slot, unix.SIGCONT)
}

// Freeze stops the slot's VMM, if it has one, for a reason other than its lease.
func (t Table) Freeze(slot string) error { return unlessGone(t.signal(slot, unix.SIGSTOP)) }

// Thaw undoes Freeze, unless the slot's lease has lapsed. The next renewal then does.
func (t Table) Thaw(slot string) error {
	if t.lapsed(slot) {
		return nil
	}
	err := t.signal(slot, unix.SIGCONT)
	if err == nil && t.lapsed(slot) { // an enforcer may have come in between
		_, err = t.freeze(slot)
	}
	return unlessGone(err)
}

func unlessGone(err error) error {
	if errors.Is(err, vmm.ErrGone) {
		return nil
	}
	return err
}
