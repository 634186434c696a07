//go:build !linux

package quiet

// WarmFreePages does nothing where no benchmark runs.
func WarmFreePages(int) {}
