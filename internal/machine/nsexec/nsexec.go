// Package nsexec runs code on an operating system thread whose namespaces it may change.
package nsexec

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// Do runs f on a locked thread that ends when f returns, and that is never the main thread. So f
// may call setns or unshare, and the sockets and processes that it makes are in those namespaces.
//
// Goroutines that f starts run in the process's own namespaces. A process that f starts must not
// set Pdeathsig, which fires when the thread ends.
func Do(f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread cannot end, and /proc/self shows its namespaces. Holding it here
			// forces the second attempt onto another.
			defer runtime.UnlockOSThread()
			done <- Do(f)
			return
		}
		// The runtime ends a thread whose goroutine returns while locked to it.
		done <- f()
	}()
	return <-done
}
