//go:build !linux

package bench

func warmFreePages(int) {}
