package boot

import (
	"encoding/binary"
	"fmt"
	"os"
	"os/signal"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Machine changes the state of the guest's kernel.
type Machine struct {
	random int // opened at boot, so nothing that happens to /dev can stop a reseed
}

func openMachine() (*Machine, error) {
	fd, err := unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open /dev/urandom: %w", err)
	}
	return &Machine{random: fd}, nil
}

// SetClock sets the wall clock.
func (*Machine) SetClock(now time.Time) error {
	ts := unix.NsecToTimespec(now.UnixNano())
	return unix.ClockSettime(unix.CLOCK_REALTIME, &ts)
}

// Reseed makes all later output of the kernel's generator depend on entropy.
func (m *Machine) Reseed(entropy []byte) error {
	// struct rand_pool_info: the bits to credit, the size in bytes, and the bytes.
	info := binary.NativeEndian.AppendUint32(nil, uint32(8*len(entropy)))
	info = binary.NativeEndian.AppendUint32(info, uint32(len(entropy)))
	info = append(info, entropy...)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(m.random), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info[0]))); errno != 0 {
		return fmt.Errorf("add entropy: %w", errno)
	}
	return unix.IoctlSetInt(m.random, unix.RNDRESEEDCRNG, 0)
}

// Sync writes every file system's dirty data to its drive.
func (*Machine) Sync() { unix.Sync() }

// ShutdownRequests delivers the signals by which reboot, halt and poweroff reach init. It also
// disarms the signals that would end the agent, and with it the kernel.
func ShutdownRequests() <-chan os.Signal {
	// They are caught and dropped, since commands would inherit ignoring them.
	signal.Notify(make(chan os.Signal, 1), unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGABRT, unix.SIGPIPE,
		unix.SIGILL, unix.SIGTRAP, unix.SIGBUS, unix.SIGFPE, unix.SIGSEGV, unix.SIGSTKFLT, unix.SIGSYS)
	requests := make(chan os.Signal, 1)
	signal.Notify(requests, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2)
	return requests
}

// Shutdown ends the VM. It asks for a restart, which makes both VMMs exit; a power-off would leave
// Firecracker running.
func Shutdown() {
	unix.Sync()
	_ = unix.IoctlSetInt(unix.Stdout, unix.TCSBRK, 1) // tcdrain: the last line must reach the host
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
	os.Exit(1) // the kernel panics, which also ends the sandbox
}

// DropCache frees the page cache and the caches of names and inodes. The kernel keeps dirty pages,
// so they are written first.
func (m *Machine) DropCache() error {
	m.Sync()
	return writeSetting("/proc/sys/vm/drop_caches", "3")
}
