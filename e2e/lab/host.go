//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"syscall"
)

// prepareNamespaces returns the command that runs the tests on this host: with no route out, and in
// a PID namespace that takes their processes with it.
func prepareNamespaces(ctx context.Context, o options, dir string) (*exec.Cmd, plan, error) {
	root, err := moduleRoot(ctx)
	if err != nil {
		return nil, plan{}, err
	}
	programs, err := programsDir(root)
	if err != nil {
		return nil, plan{}, err
	}
	p, err := buildTests(ctx, o, root, dir, dir)
	if err != nil {
		return nil, p, err
	}
	p.Env = append(os.Environ(), p.Env...)
	if _, err := os.Stat(programs); err == nil {
		p.Env = append(p.Env, "WARREN_TEST_BIN="+programs)
	}
	fmt.Fprintln(os.Stderr, "lab: running directly on this host")
	return &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{namespaceInit, dir},
		SysProcAttr: &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWPID, Unshareflags: syscall.CLONE_NEWNS},
	}, p, p.write(dir)
}
