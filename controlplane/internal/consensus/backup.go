package consensus

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/hashicorp/raft"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// Backup is the state as the command that began a backup left it.
type Backup struct {
	View state.View
	Term uint64
}

// Backup commits the command, and returns the very state whose captures it protects.
func (n *Node) Backup(c state.AddBackup) (Backup, error) {
	response, err := n.apply(c)
	b, _ := response.(Backup)
	return b, err
}

// Seed makes dir, which must not exist, that of a new node that is a cluster of one, has the state,
// and leads only in terms above the given one. After a crash dir is whole or absent.
func Seed(dir string, view state.View, term uint64) error {
	draft, err := os.MkdirTemp(filepath.Dir(dir), ".restore-")
	if err != nil {
		return err
	}
	if err = seed(draft, view, term); err == nil {
		err = os.Rename(draft, dir)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("write %s: %w", dir, err), os.RemoveAll(draft))
	}
	parent, err := os.Open(filepath.Dir(dir))
	if err != nil {
		return err
	}
	return errors.Join(parent.Sync(), parent.Close())
}

func seed(dir string, view state.View, term uint64) error {
	log, err := openLog(dir)
	if err != nil {
		return err
	}
	id := ids.New(ids.Node)
	if err := errors.Join(log.Set([]byte(nodeIDKey), []byte(id)), log.SetUint64([]byte(termKey), term), log.Close()); err != nil {
		return err
	}
	snapshots, err := raft.NewFileSnapshotStore(dir, keptSnapshots, io.Discard)
	if err != nil {
		return err
	}
	// The node records its real address when it first leads.
	address, transport := raft.NewInmemTransport("")
	alone := raft.Configuration{Servers: []raft.Server{{ID: raft.ServerID(id), Address: address}}}
	sink, err := snapshots.Create(raft.SnapshotVersionMax, 1, term, alone, 1, transport)
	if err != nil {
		return err
	}
	return snapshot{view: view}.Persist(sink)
}
