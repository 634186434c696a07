package firecracker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/guestmem"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/tinyguest"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/filelock"
)

const (
	// proofDir is the same for all of a machine's hostds, so each clears what a killed one has left.
	proofDir     = "/run/warren/proof"
	proofUID     = 1_899_999_998 // just below the slots'
	proofTimeout = time.Minute
)

// chooseMethod takes the fastest method that works with this executable on this kernel.
func (d *Driver) chooseMethod(ctx context.Context) {
	for d.Method = CopyTracked; d.Method != Diff; d.Method-- {
		err := d.prove(ctx)
		if err == nil {
			return
		}
		if d.Method == CopyTracked {
			d.slowCaptures = fmt.Errorf("captures after a sandbox's first checkpoint take Firecracker's diff, since writes cannot be tracked: %w", err)
		} else {
			d.slowCaptures = fmt.Errorf("all captures take Firecracker's diff, since copying memory out of it does not work: %w", err)
		}
	}
}

// prove takes a tiny guest through captures by the driver's method, and has it check itself after a restore.
// The methods other than Diff rest on behaviour that Firecracker does not document.
func (d *Driver) prove(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, proofTimeout)
	defer cancel()
	p := newProof(d, proofDir)
	lock, err := lockProofDir(ctx)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := p.clear(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.clear()) }()
	return p.run(ctx)
}

func lockProofDir(ctx context.Context) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(proofDir), 0o755); err != nil {
		return nil, err
	}
	for {
		lock, err := filelock.Create(proofDir + ".lock")
		if !errors.Is(err, filelock.ErrHeld) || !await.Sleep(ctx, 20*time.Millisecond) {
			return lock, err
		}
	}
}

// proof runs one VM at a time, on plain files.
type proof struct {
	driver  *Driver
	dir     string
	machine hostrpc.Machine
	jail    vmm.Jail
	vm      *vm // or nil
	guest   tinyguest.Guest
}

func newProof(d *Driver, dir string) *proof {
	return &proof{driver: d, dir: dir, machine: hostrpc.Machine{CPUs: 1, MemoryMiB: 4}, jail: vmm.Jail{
		Dir: filepath.Join(dir, "jail"), FilesDir: filepath.Join(dir, "volumes"), UID: proofUID,
		Enter: func(attr *syscall.SysProcAttr) (func(), error) {
			attr.Cloneflags |= syscall.CLONE_NEWNET
			return func() {}, nil
		},
	}}
}

func (p *proof) run(ctx context.Context) error {
	// Each round writes to pages of the rounds before it, and to new ones.
	pages := func(round int) tinyguest.Pattern {
		return tinyguest.Pattern{First: tinyguest.FirstPage + round, Runs: 8, RunPages: 2, GapPages: 6}
	}
	rounds := 0
	write := func(ctx context.Context) error {
		rounds++
		return p.guest.Write(ctx, pages(rounds), rounds)
	}
	check := func(ctx context.Context) (err error) {
		for round := 1; round <= rounds && err == nil; round++ {
			err = p.guest.Check(ctx, pages(round), round)
		}
		return err
	}
	resume := func(ctx context.Context) error { return p.vm.Resume(ctx) }
	for _, step := range []func(context.Context) error{
		p.boot, write, p.capture,
		p.restore, write, p.copyAhead, write, p.capture, resume, write, p.copyAhead, write, p.capture,
		p.restore, check,
	} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (p *proof) path(name string) string { return filepath.Join(p.jail.FilesDir, name) }

// create makes a file that the VMM can write.
func (p *proof) create(name string, content []byte) error {
	return errors.Join(os.WriteFile(p.path(name), content, 0o600), os.Chown(p.path(name), proofUID, proofUID))
}

func (p *proof) boot(ctx context.Context) error {
	if err := errors.Join(os.MkdirAll(p.jail.FilesDir, 0o700), os.Chown(p.jail.FilesDir, proofUID, proofUID)); err != nil {
		return err
	}
	kernel, err := tinyguest.Install(p.dir)
	err = errors.Join(err, p.create(storageapi.MemoryOutFile, nil))
	for i := range storageapi.Drives {
		err = errors.Join(err, p.create(storageapi.DriveFile(i), make([]byte, guestmem.PageBytes)))
	}
	if err == nil {
		err = p.launch(ctx)
	}
	if err == nil {
		err = p.vm.Boot(ctx, p.machine, kernel)
	}
	if err != nil {
		return err
	}
	return p.guest.AwaitBoot(ctx)
}

// restore starts from the last capture. Later ones go on top of the same output file.
func (p *proof) restore(ctx context.Context) error {
	if err := p.launch(ctx); err != nil {
		return err
	}
	memory, err := os.ReadFile(p.path(storageapi.MemoryOutFile))
	if err := errors.Join(err, p.create(storageapi.MemoryFile, memory), os.Rename(p.path(storageapi.StateOutFile), p.path(storageapi.StateFile))); err != nil {
		return err
	}
	return p.vm.Restore(ctx)
}

func (p *proof) withOutput(f func(guestmem.Sink) error) error {
	out, err := os.OpenFile(p.path(storageapi.MemoryOutFile), os.O_WRONLY|syscall.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	return errors.Join(f(guestmem.File{File: out}), out.Close())
}

func (p *proof) copyAhead(ctx context.Context) error {
	return p.withOutput(func(out guestmem.Sink) error {
		_, err := p.vm.CopyAhead(ctx, out)
		return err
	})
}

func (p *proof) capture(ctx context.Context) error {
	if err := p.vm.Pause(ctx); err != nil {
		return err
	}
	return p.withOutput(func(out guestmem.Sink) error { return p.vm.Capture(ctx, false, out) })
}

// launch replaces the VMM with a new one.
func (p *proof) launch(ctx context.Context) error {
	if err := errors.Join(p.endVMM(), os.Mkdir(p.jail.Dir, 0o700)); err != nil {
		return err
	}
	theirs, ours, err := os.Pipe()
	if err != nil {
		return err
	}
	defer theirs.Close()
	p.jail.Input, p.guest.Input = theirs, ours
	if p.vm, err = p.driver.open(ctx, p.jail); err != nil {
		return err
	}
	p.guest.Console = p.vm.process.Console
	return nil
}

func (p *proof) endVMM() error {
	if p.vm != nil {
		p.vm.process.Kill()
		<-p.vm.process.Done()
		p.vm.Close()
	}
	if p.guest.Input != nil {
		_ = p.guest.Input.Close() // a pipe
	}
	p.vm, p.guest.Input = nil, nil
	return os.RemoveAll(p.jail.Dir)
}

func (p *proof) clear() error {
	_ = vmm.Signal(p.jail.Dir, syscall.SIGKILL) // there is none, unless a hostd was killed
	return errors.Join(p.endVMM(), os.RemoveAll(p.dir))
}
