package vmm

import (
	"errors"

	"golang.org/x/sys/unix"
)

// JailsDir is the directory, in a host's data directory, that has the Jail.Dir of each slot.
const JailsDir = "slots"

// Signal signals the VMM that was launched with dir as its Jail.Dir, or returns ErrGone. Unlike
// FindProcess it leaves the console alone, so any process may call it.
func Signal(dir string, sig unix.Signal) error {
	_, pidfd, err := openPidfd(dir)
	if err != nil {
		return err
	}
	defer pidfd.Close()
	if err = unix.PidfdSendSignal(int(pidfd.Fd()), sig, nil, 0); errors.Is(err, unix.ESRCH) {
		return ErrGone
	}
	return err
}
