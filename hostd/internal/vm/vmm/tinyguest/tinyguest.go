// Package tinyguest is a guest of forty instructions, which writes to its pages and checks them on request.
// It needs no Linux, so it boots in milliseconds wherever /dev/kvm opens, PVM included.
//
// It never sleeps: between commands it polls its serial port.
package tinyguest

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
)

// FirstPage is the lowest page that the guest does not need for itself.
const FirstPage = 512

// Pattern is a set of pages: runs of equal length, with equal gaps between them.
type Pattern struct {
	// First is the first page's physical address, in pages. The last must lie below 8 GiB.
	First                    int
	Runs, RunPages, GapPages int
}

// Install writes the guest into dir, for vmm.VM's Boot.
func Install(dir string) (vmm.Kernel, error) {
	k := vmm.Kernel{Image: filepath.Join(dir, "tinyguest")}
	return k, os.WriteFile(k.Image, Kernel(), 0o644)
}

// Guest talks to one guest. A copy of it that is made at a capture, with another Input and Console, talks to a restore of
// that capture. A guest takes at most 127 commands, counting those before its restores.
type Guest struct {
	// Input is the other end of the jail's Input.
	Input   *os.File
	Console *vmm.Console

	commands int
}

// ErrWrong says that the guest has found a page, or its count of commands, to be other than it should be.
var ErrWrong = errors.New("the guest has ended, as it does when its memory or its registers are wrong")

// AwaitBoot returns once a guest that was booted is ready.
func (g *Guest) AwaitBoot(ctx context.Context) error { return g.awaitAnswer(ctx) }

// Write has the guest leave a trace in each page. Each round from 0 to 511 writes a word of its own, so it
// leaves the traces of the others as they are.
func (g *Guest) Write(ctx context.Context, p Pattern, round int) error { return g.do(ctx, p, round, 0) }

// Check returns ErrWrong unless each page has the round's trace.
func (g *Guest) Check(ctx context.Context, p Pattern, round int) error { return g.do(ctx, p, round, 1) }

func (g *Guest) do(ctx context.Context, p Pattern, round int, check uint32) error {
	if g.commands++; firstAnswer+g.commands > 0xff {
		return errors.New("the guest takes no more commands")
	}
	if err := binary.Write(g.Input, binary.LittleEndian, command{
		Address: uint64(p.First)<<12 + 8*uint64(round), Runs: uint32(p.Runs), RunPages: uint32(p.RunPages), GapPages: uint32(p.GapPages),
		Number: uint32(g.commands), Check: check,
	}); err != nil {
		return fmt.Errorf("send the guest a command: %w", err)
	}
	return g.awaitAnswer(ctx)
}

func (g *Guest) awaitAnswer(ctx context.Context) error {
	err := g.Console.WaitFor(ctx, string([]byte{byte(firstAnswer + g.commands)}))
	if errors.Is(err, vmm.ErrGone) {
		return ErrWrong
	}
	return err
}
