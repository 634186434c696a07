package lease

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
)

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
