//go:build !linux

package dev

import (
	"errors"
	"syscall"
)

func supported() error {
	return errors.New("sandboxes run on Linux only; set WARREN_ENDPOINT and WARREN_API_KEY to use a cluster elsewhere")
}

func hasKVM(bool) bool { return false }

// ChildAttr puts a child in its own process group. Only Linux signals a parent's death.
func ChildAttr(syscall.Signal) *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }

func unmount(string) error { return nil }
