package consensus

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"go.etcd.io/bbolt"
)

// scrubbedKey is set in the log once ScrubOnce has finished.
const scrubbedKey = "WarrenScrubbed"

// ScrubOnce leaves nothing in the node's files of what the replica held earlier and no longer does. Raft alone
// keeps old entries, an old snapshot, and what lies in the log's free pages. After it has succeeded once for a
// directory, it does nothing.
func (n *Node) ScrubOnce() error {
	if _, err := n.log.Get([]byte(scrubbedKey)); !errors.Is(err, raftboltdb.ErrKeyNotFound) {
		return err
	}
	if err := n.Compact(); err != nil {
		return err
	}
	saved, err := n.fsm.snapshots.List()
	if err != nil || len(saved) == 0 {
		return errors.Join(errors.New("find the newest snapshot"), err)
	}
	// The snapshot's last entry stays, since a leader compares its own log with that one.
	keepFrom := saved[0].Index
	if err := removeSnapshotsBefore(n.log.dir, keepFrom); err != nil {
		return err
	}
	if err := n.log.DeleteRange(0, keepFrom-1); err != nil {
		return err
	}
	if err := n.log.rewrite(); err != nil {
		return fmt.Errorf("rewrite the Raft log: %w", err)
	}
	return n.log.Set([]byte(scrubbedKey), []byte{1})
}

// removeSnapshotsBefore also removes those that a crash left unfinished. Raft names each TERM-INDEX-TIME.
func removeSnapshotsBefore(dir string, index uint64) error {
	dir = filepath.Join(dir, "snapshots")
	entries, err := os.ReadDir(dir)
	for _, e := range entries {
		var term, at uint64
		if _, unknown := fmt.Sscanf(e.Name(), "%d-%d-", &term, &at); unknown == nil && at < index {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, e.Name())))
		}
	}
	return errors.Join(err, syncDir(dir))
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// logStore is Raft's log and its few variables, in a file that can be replaced while Raft runs.
type logStore struct {
	dir string
	// mu is held for writing while bolt is replaced.
	mu   sync.RWMutex
	bolt *raftboltdb.BoltStore
}

func openLogStore(dir string) (*logStore, error) {
	bolt, err := openLog(dir)
	return &logStore{dir: dir, bolt: bolt}, err
}

// rewrite replaces the file by one that has only what is in use. After a crash the one or the other is there.
func (s *logStore) rewrite() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.bolt.Close(); err != nil {
		return err
	}
	failure := compactFile(filepath.Join(s.dir, logFile))
	bolt, err := openLog(s.dir)
	if err == nil {
		s.bolt = bolt
	}
	return errors.Join(failure, err)
}

func compactFile(path string) error {
	draft := path + ".new"
	if err := os.Remove(draft); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	from, err := bbolt.Open(path, 0o600, &bbolt.Options{ReadOnly: true, Timeout: heartbeatTimeout})
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := bbolt.Open(draft, 0o600, nil)
	if err != nil {
		return err
	}
	if err := errors.Join(bbolt.Compact(to, from, 16<<20), to.Close()); err != nil {
		return errors.Join(err, os.Remove(draft))
	}
	if err := os.Rename(draft, path); err != nil {
		return err
	}
	return syncDir(filepath.Dir(path))
}

// The rest passes raft.LogStore and raft.StableStore on.

func (s *logStore) FirstIndex() (uint64, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.bolt.FirstIndex()
}

func (s *logStore) LastIndex() (uint64, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.bolt.LastIndex()
}

func (s *logStore) GetLog(index uint64, entry *raft.Log) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.bolt.GetLog(index, entry)
}

func (s *logStore) StoreLog(entry *raft.Log) error { return s.StoreLogs([]*raft.Log{entry}) }

func (s *logStore) StoreLogs(entries []*raft.Log) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.bolt.StoreLogs(entries)
}

func (s *logStore) DeleteRange(first, last uint64) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.bolt.DeleteRange(first, last)
}

func (s *logStore) Set(key, value []byte) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.bolt.Set(key, value)
}

func (s *logStore) Get(key []byte) ([]byte, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.bolt.Get(key)
}

func (s *logStore) SetUint64(key []byte, value uint64) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.bolt.SetUint64(key, value)
}

func (s *logStore) GetUint64(key []byte) (uint64, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.bolt.GetUint64(key)
}

func (s *logStore) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.bolt.Close()
}
