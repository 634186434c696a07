package sandbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const recordVersion = 1

// record is what a later hostd needs to know about a VM.
type record struct {
	Version int          `json:"version"`
	VM      hostrpc.VM   `json:"vm"`
	Slot    string       `json:"slot"`
	Meta    microvm.Meta `json:"meta"`
	// Egress is set if the rules need the egress proxy, and names secrets without their values.
	// The kernel holds all other rules by itself.
	Egress *hostrpc.Egress `json:"egress,omitempty"`
	Lease  time.Duration   `json:"lease,omitempty"`
	Closed bool            `json:"closed,omitempty"`
	End    *hostrpc.End    `json:"end,omitempty"`
}

func recordedEgress(e hostrpc.Egress) *hostrpc.Egress {
	if !e.NeedsProxy() {
		return nil
	}
	return &e
}

// records is a directory with one file for each VM. The files are not synced: they have to
// outlive hostd, and no VM outlives the machine.
type records string

func (dir records) path(vm hostrpc.VM) string {
	return filepath.Join(string(dir), fmt.Sprintf("%s.%d.json", vm.Sandbox, vm.Epoch))
}

// put writes a record. An ended VM's goes to a second file, because ext4 flushes a file that is
// renamed over another.
func (dir records) put(r record) error {
	r.Version = recordVersion
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	path := dir.path(r.VM)
	if r.End != nil {
		path += endedSuffix
	}
	if err := os.WriteFile(path+".tmp", data, 0o600); err != nil {
		_ = os.Remove(path + ".tmp")
		return err
	}
	return os.Rename(path+".tmp", path)
}

const endedSuffix = ".ended"

func (dir records) remove(vm hostrpc.VM) error {
	for _, path := range []string{dir.path(vm), dir.path(vm) + endedSuffix} {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// load returns the latest record of each VM, and removes files that a crash left unfinished.
func (dir records) load() (map[hostrpc.VM]record, error) {
	if err := os.MkdirAll(string(dir), 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(string(dir)) // sorted, so an ended record comes last
	if err != nil {
		return nil, err
	}
	all := map[hostrpc.VM]record{}
	for _, e := range entries {
		path := filepath.Join(string(dir), e.Name())
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		var r record
		switch {
		case strings.HasSuffix(path, ".tmp") || json.Unmarshal(data, &r) != nil:
			if err := os.Remove(path); err != nil {
				return nil, err
			}
		case r.Version > recordVersion:
			return nil, fmt.Errorf("%s was written by a later release of Warren", path)
		default:
			all[r.VM] = r
		}
	}
	return all, nil
}
