//go:build linux

package kvm

// RunsLinux reports whether Firecracker can boot a guest here. On PVM, a kernel other than Warren's
// own is taken to be built for PVM.
func (s State) RunsLinux(customKernel bool) bool {
	return s.Kind == Usable || s.Kind == PVM && customKernel
}
