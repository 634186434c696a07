// Package slot makes, ahead of time, everything that a VM needs from its host: a uid, a network namespace, a cgroup, a
// directory for its drives and memory, and a VMM.
package slot

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/cgroup"
	"github.com/warren-vm/warren/hostd/internal/vm/network"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/trace"
)

// FirstUID is the uid of index 0. It lies above the ranges that distributions hand out.
const FirstUID = 1_900_000_000

// destroyTimeout bounds the wait for a killed VMM, which can be stuck in a read of the store.
const destroyTimeout = 5 * time.Minute

// Slot is the place of one VM. It is used once.
type Slot struct {
	// Name is also the name of its directory in Files.
	Name  string
	Net   *network.Namespace
	Group *cgroup.Group
	VM    vmm.VM
	Jail  vmm.Jail

	index int
}

// Maker makes and destroys slots. It is safe for concurrent use.
type Maker struct {
	// Dir is the host's data directory.
	Dir    string
	Driver vmm.Driver
	// OtherDrivers are other releases of the same VMM, which only restore what they captured.
	OtherDrivers map[hostrpc.Class]vmm.Driver
	Network      *network.Host
	Cgroups      *cgroup.Parent
	Files        Files
	Logger       *slog.Logger

	nextIndex atomic.Int64
}

// Files provides each slot with a directory of its drives and memory.
type Files interface {
	// Add makes a slot's directory.
	Add(ctx context.Context, slot string, uid int) error
	// Attach fills it.
	Attach(ctx context.Context, req storageapi.AttachRequest) error
	// Remove discards it, and succeeds if there is none.
	Remove(ctx context.Context, slot string) error
	// Path returns where it is.
	Path(slot string) string
}

func (m *Maker) slotsDir() string { return filepath.Join(m.Dir, vmm.JailsDir) }

// newSlot describes a slot without touching the system.
func (m *Maker) newSlot(name string, index int) *Slot {
	s := &Slot{Name: name, index: index}
	s.Jail = vmm.Jail{
		Dir:      filepath.Join(m.slotsDir(), name),
		FilesDir: m.Files.Path(name),
		UID:      FirstUID + index,
		Tap:      network.TapName,
		Enter: func(attr *syscall.SysProcAttr) (func(), error) {
			if err := s.Net.Enter(); err != nil {
				return nil, err
			}
			return s.Group.Enter(attr)
		},
	}
	return s
}

func groupName(index int) string { return fmt.Sprintf("slot-%d", index) }

// Make returns an empty slot.
func (m *Maker) Make(ctx context.Context) (*Slot, error) { return m.makeFor(ctx, m.Driver) }

func (m *Maker) makeFor(ctx context.Context, driver vmm.Driver) (*Slot, error) {
	name := strings.ToLower(rand.Text()[:16])
	index, err := m.claim(name)
	if err != nil {
		return nil, err
	}
	s := m.newSlot(name, index)
	if err := m.setUp(ctx, s, driver); err != nil {
		m.Destroy(s)
		return nil, fmt.Errorf("make a slot: %w", err)
	}
	return s, nil
}

func (m *Maker) setUp(ctx context.Context, s *Slot, driver vmm.Driver) (err error) {
	if err := os.MkdirAll(s.Jail.Dir, 0o700); err != nil {
		return err
	}
	if s.Group, err = m.Cgroups.Group(groupName(s.index)); err != nil {
		return err
	}
	if s.Net, err = m.Network.Add(s.index, s.Jail.UID); err != nil {
		return err
	}
	if err := m.Files.Add(ctx, s.Name, s.Jail.UID); err != nil {
		return err
	}
	s.VM, err = driver.Open(ctx, s.Jail)
	return err
}

// Load says what a slot is to run.
type Load struct {
	Capture string
	Machine hostrpc.Machine
	// Boot leaves the capture's memory out.
	Boot bool
}

// Limits returns what a VMM may use on behalf of a guest.
func Limits(m hostrpc.Machine, t vmm.Traits) cgroup.Limits {
	return cgroup.Limits{
		// The extra half core is for devices, and the 64th of the memory for page tables.
		MilliCPUs:   m.CPUs*1000 + 500,
		MemoryBytes: int64(m.MemoryMiB+m.MemoryMiB/64+t.OverheadMiB) << 20,
		PIDs:        m.CPUs + 256,
	}
}

// Fill attaches the load's capture to an empty slot, and leaves it ready for Boot or Restore.
func (m *Maker) Fill(ctx context.Context, s *Slot, l Load) error {
	traits := m.Driver.Traits()
	if err := s.Group.SetLimits(Limits(l.Machine, traits)); err != nil {
		return err
	}
	req := storageapi.AttachRequest{
		Slot: storageapi.Slot{Name: s.Name}, Capture: l.Capture, LenientMemory: traits.LenientMemory,
	}
	trace.Mark(ctx, "slot")
	if l.Boot {
		req.BlankMemoryBytes, req.DiskBytes = int64(l.Machine.MemoryMiB)<<20, int64(l.Machine.DiskMiB)<<20
		return m.Files.Attach(ctx, req)
	}
	if err := m.Files.Attach(ctx, req); err != nil {
		return err
	}
	trace.Mark(ctx, "attach")
	defer trace.Mark(ctx, "launch")
	return s.VM.Prepare(ctx, l.Machine)
}

// Kill ends the slot's VMM, if it has one, and does not wait.
func (s *Slot) Kill() {
	if p := s.process(); p != nil {
		p.Kill()
	}
}

func (s *Slot) process() *vmm.Process {
	if s.VM == nil {
		return nil
	}
	return s.VM.Process()
}

// dead reports whether the slot's VMM was launched and has exited.
func (s *Slot) dead() bool {
	p := s.process()
	if p == nil {
		return false
	}
	select {
	case <-p.Done():
		return true
	default:
		return false
	}
}

// stuckAfter is the time after which a killed VMM is taken to wait for one of its drives.
const stuckAfter = 2 * time.Second

// Destroy kills the VMM and removes all of the slot, however much of it was made. If a part
// cannot be removed, the slot keeps its index, and the next Recover tries again.
func (m *Maker) Destroy(s *Slot) {
	ctx, cancel := context.WithTimeout(context.Background(), destroyTimeout)
	defer cancel()
	var errs []error
	if p := s.process(); p != nil {
		// A VMM cannot exit while a request to its block device waits for the store or for room. Removing its files ends
		// such waits.
		stuck := time.AfterFunc(stuckAfter, func() { _ = m.Files.Remove(ctx, s.Name) })
		errs = append(errs, kill(ctx, p))
		stuck.Stop()
	}
	if s.Net != nil {
		_ = s.Net.Remove() // only descriptors are closed
	}
	s.Abandon()
	if s.Group != nil {
		errs = append(errs, s.Group.Remove())
	}
	// A storage server that does not answer has died, and its slots with it.
	if err := m.Files.Remove(ctx, s.Name); errors.As(err, new(*rpc.Error)) && !errors.Is(err, rpc.Unavailable) {
		errs = append(errs, err)
	}
	err := errors.Join(append(errs, os.RemoveAll(s.Jail.Dir))...)
	if err == nil {
		err = unclaim(s.index)
	}
	if err != nil {
		m.Logger.Error("cannot remove a slot", "slot", s.Name, "error", err)
	}
}

func kill(ctx context.Context, p *vmm.Process) error {
	p.Kill()
	select {
	case <-p.Done():
		return nil
	case <-ctx.Done():
		return fmt.Errorf("process %d outlives SIGKILL", p.PID)
	}
}

// Abandon closes hostd's handles on the slot, and leaves its VMM running for Recover.
func (s *Slot) Abandon() {
	if s.VM != nil {
		s.VM.Close()
	}
	if s.Net != nil {
		_ = s.Net.Close() // only descriptors are closed
	}
}

// ServedFiles implements Files with the storage server of the host whose data directory is Dir.
type ServedFiles struct {
	Dir    string
	Client rpc.Client
	// Block is the front end that slots ask for.
	Block storageapi.Block
}

// Add implements Files.
func (f ServedFiles) Add(ctx context.Context, slot string, uid int) error {
	_, err := storageapi.AddSlot.Call(ctx, f.Client, storageapi.AddSlotRequest{Slot: storageapi.Slot{Name: slot}, UID: uint32(uid), Block: f.Block})
	return err
}

// Attach implements Files.
func (f ServedFiles) Attach(ctx context.Context, req storageapi.AttachRequest) error {
	_, err := storageapi.Attach.Call(ctx, f.Client, req)
	if err == nil && req.BlankMemoryBytes == 0 {
		go f.readAhead(context.WithoutCancel(ctx), req.Slot) // ends with the slot at the latest
	}
	return err
}

// Remove implements Files.
func (f ServedFiles) Remove(ctx context.Context, slot string) error {
	_, err := storageapi.RemoveSlot.Call(ctx, f.Client, storageapi.Slot{Name: slot})
	return err
}

// Path implements Files.
func (f ServedFiles) Path(slot string) string {
	return filepath.Join(f.Dir, storageapi.MountName, slot)
}
