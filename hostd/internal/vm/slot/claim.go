package slot

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// claimsDir has a symbolic link for each index in use, which leads to its slot's directory. An
// index fixes a uid, a cgroup and an address, so it must be unique among all hostds of a machine,
// and stay taken while its hostd is down.
const claimsDir = "/run/warren/slots"

func claimPath(index int) string { return filepath.Join(claimsDir, strconv.Itoa(index)) }

// claim takes a free index. It cycles through all of them, so that the kernel has long finished with the last slot that had
// the index.
func (m *Maker) claim(name string) (int, error) {
	if err := os.MkdirAll(claimsDir, 0o755); err != nil {
		return 0, err
	}
	size := m.Network.Slots()
	for range size {
		index := int(m.nextIndex.Add(1)-1) % size
		if err := os.Symlink(filepath.Join(m.slotsDir(), name), claimPath(index)); !errors.Is(err, fs.ErrExist) {
			return index, err
		}
	}
	return 0, rpc.Errorf(rpc.Busy, "all %d addresses of the sandbox network are in use", size)
}

func unclaim(index int) error { return os.Remove(claimPath(index)) }

// Recover deals with the slots that an earlier hostd left. It returns, by name, those that keep
// accepts and whose VMM still runs, and destroys the rest.
func (m *Maker) Recover(ctx context.Context, keep func(name string) bool) (map[string]*Slot, error) {
	claims, err := os.ReadDir(claimsDir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	kept := map[string]*Slot{}
	for _, c := range claims {
		index, notIndex := strconv.Atoi(c.Name())
		dir, err := os.Readlink(filepath.Join(claimsDir, c.Name()))
		if notIndex != nil || err != nil || filepath.Dir(dir) != m.slotsDir() {
			continue
		}
		s := m.newSlot(filepath.Base(dir), index)
		if s.Group, err = m.Cgroups.Group(groupName(index)); err != nil {
			return nil, err
		}
		if keep(s.Name) {
			err := m.adopt(ctx, s)
			if err == nil {
				kept[s.Name] = s
				continue
			}
			m.Logger.Warn("cannot adopt a VM", "slot", s.Name, "error", err)
		}
		killStray(ctx, s.Jail.Dir)
		m.Destroy(s)
	}

	// A directory without a claim is from before the machine booted.
	dirs, _ := os.ReadDir(m.slotsDir())
	for _, d := range dirs {
		if kept[d.Name()] == nil {
			if err := os.RemoveAll(filepath.Join(m.slotsDir(), d.Name())); err != nil {
				return nil, err
			}
		}
	}
	return kept, nil
}

func (m *Maker) adopt(ctx context.Context, s *Slot) error {
	p, err := vmm.FindProcess(s.Jail.Dir)
	if err != nil {
		return err
	}
	if s.Net, err = m.Network.Adopt(s.index, p.PID); err == nil {
		s.VM, err = m.Driver.Adopt(ctx, s.Jail, p)
	}
	if err != nil {
		p.Close()
		return fmt.Errorf("adopt process %d: %w", p.PID, err)
	}
	return nil
}

// killStray kills a VMM that may not have reached its cgroup.
func killStray(ctx context.Context, dir string) {
	if p, err := vmm.FindProcess(dir); err == nil {
		ctx, cancel := context.WithTimeout(ctx, destroyTimeout)
		defer cancel()
		_ = kill(ctx, p) // removing the cgroup reports a survivor
		p.Close()
	}
}
