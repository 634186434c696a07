package vmm

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// userfaultFD is the descriptor at which a VMM that was launched with Command.Userfault has it.
const userfaultFD = 3

// Userfault returns a copy of the userfaultfd that Command.Userfault gave the process.
func (p *Process) Userfault() (*os.File, error) {
	fd, err := p.copyDescriptor(userfaultFD)
	if err != nil {
		return nil, fmt.Errorf("get the VMM's userfaultfd: %w", err)
	}
	return os.NewFile(uintptr(fd), "userfaultfd"), nil
}

// errExited says that a traced process has exited. It has not been reaped.
var errExited = errors.New("it has exited")

// giveUserfault follows a traced jailer until it has become the VMM, has that open a userfaultfd before its
// first instruction, and stops tracing it. Only a process itself can open one for its memory.
//
// It must run on the thread that started the process.
func giveUserfault(pid int) error {
	// The process stops after each exec: of the jailer, and of the VMM.
	err := awaitTrap(pid)
	if err == nil {
		err = errors.Join(unix.PtraceCont(pid, 0), awaitTrap(pid))
	}
	if err != nil {
		return err
	}
	const userModeOnly = 1 // which needs no privilege, and does not limit asynchronous write protection
	fd, err := callIn(pid, unix.SYS_USERFAULTFD, userModeOnly|unix.O_CLOEXEC)
	switch {
	case err != nil:
		return err
	case fd < 0:
		return os.NewSyscallError("userfaultfd", unix.Errno(-fd))
	case fd != userfaultFD:
		return fmt.Errorf("its first free descriptor is %d", fd)
	}
	return unix.PtraceDetach(pid)
}

// callIn has a stopped process of one thread make a system call, and leaves it as it was.
func callIn(pid int, number, argument uint64) (result int64, err error) {
	var saved unix.PtraceRegs
	if err := unix.PtraceGetRegs(pid, &saved); err != nil {
		return 0, err
	}
	at, instruction, code := uintptr(saved.Rip), []byte{0x0f, 0x05}, make([]byte, 2) // syscall
	if _, err := unix.PtracePeekText(pid, at, code); err != nil {
		return 0, err
	}
	regs := saved
	regs.Rax, regs.Rdi = number, argument
	_, err = unix.PtracePokeText(pid, at, instruction)
	err = errors.Join(err, unix.PtraceSetRegs(pid, &regs))
	for stops := 0; stops < 2 && err == nil; stops++ { // on entering the call, and on leaving it
		err = errors.Join(unix.PtraceSyscall(pid, 0), awaitTrap(pid))
	}
	if err != nil {
		return 0, err
	}
	_, err = unix.PtracePokeText(pid, at, code)
	err = errors.Join(err, unix.PtraceGetRegs(pid, &regs), unix.PtraceSetRegs(pid, &saved))
	return int64(regs.Rax), err
}

// awaitTrap waits until a traced process stops for its tracer.
func awaitTrap(pid int) error {
	var info unix.Siginfo
	for {
		err := unix.Waitid(unix.P_PID, pid, &info, unix.WEXITED|unix.WSTOPPED|unix.WNOWAIT, nil)
		if err == nil {
			break
		} else if !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("waitid", err)
		}
	}
	const trapped, statusOffset = 4, 24 // CLD_TRAPPED, and si_status
	if info.Code != trapped {
		return errExited
	}
	if signal := unix.Signal(*(*int32)(unsafe.Add(unsafe.Pointer(&info), statusOffset))); signal != unix.SIGTRAP {
		return fmt.Errorf("it got %s", unix.SignalName(signal))
	}
	return nil
}
