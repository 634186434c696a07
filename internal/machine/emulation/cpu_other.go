//go:build !linux || !amd64

package emulation

import "errors"

func tscKHz() (uint64, error) { return 0, errors.New("guests need a Linux host on x86-64") }

func hypervisor() string { return "" }
