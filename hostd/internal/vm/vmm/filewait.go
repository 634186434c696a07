package vmm

import (
	"fmt"
	"os"
	"slices"
)

// WaitsForFile reports whether the VMM's main thread is in a call on a file. Firecracker serves its drives on that
// thread, and answers no request while one of them waits for the store or for room on the host's disk.
func (p *Process) WaitsForFile() bool {
	call, _ := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", p.PID)) // unreadable if it has exited
	number := -1
	_, _ = fmt.Sscan(string(call), &number)
	return slices.Contains(fileCalls, number)
}
