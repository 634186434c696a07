package controlplane

import (
	"bufio"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/consensus"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// A backup's file is gzip, whose checksum covers it. It holds a backupHeader on one line, and then a
// snapshot of the state, which has a version of its own.
const (
	backupFormat  = "warren-backup"
	backupVersion = 1

	// uploadWait is how long a backup waits for captures that are on their way to the store.
	uploadWait = 30 * time.Second
)

type backupHeader struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
	ID      string `json:"id"`
	// Term is the Raft term in which the backup was made.
	Term      uint64    `json:"term"`
	CreatedAt time.Time `json:"created_at"`
}

// Backup implements api.Cluster.
func (n *node) Backup(ctx context.Context) (id string, write func(io.Writer) error, err error) {
	if err := n.awaitUploads(ctx); err != nil {
		return "", nil, err
	}
	if _, ok := n.store.View().Secrets().Key(); !ok {
		return "", nil, rpc.Errorf(rpc.Unavailable, "the cluster has not encrypted its registry logins yet; it does so once most of its nodes run this release")
	}
	header := backupHeader{Format: backupFormat, Version: backupVersion, ID: ids.New(ids.Backup), CreatedAt: time.Now().UTC()}
	b, err := n.raft.Backup(state.AddBackup{ID: header.ID, At: header.CreatedAt})
	header.Term = b.Term
	return header.ID, func(w io.Writer) error {
		packed, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // the level is valid
		if err := errors.Join(json.NewEncoder(packed).Encode(header), b.View.Save(packed)); err != nil {
			return err
		}
		return packed.Close()
	}, err
}

// awaitUploads gives the captures that are not durable now some time to become so.
func (n *node) awaitUploads(ctx context.Context) error {
	var waiting []string
	view := n.store.View()
	for h := range view.Hosts().All() {
		for c := range view.CapturesHeldBy(h.ID) {
			waiting = append(waiting, c.ID)
		}
	}
	for giveUp := time.After(uploadWait); ; {
		changed, view := n.store.Changed(), n.store.View()
		if waiting = slices.DeleteFunc(waiting, func(id string) bool { c, _ := view.Capture(id); return c.Durable() || c.Lost }); len(waiting) == 0 {
			return nil
		}
		select {
		case <-changed:
		case <-giveUp:
			n.cfg.Logger.Warn("a backup goes without captures that have not reached the store", "captures", len(waiting))
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// DeleteBackup implements api.Cluster.
func (n *node) DeleteBackup(id string) error { return n.raft.Apply(state.DeleteBackup{ID: id}) }

// Restore fills a data directory that holds no cluster from a backup's file. Run then starts the
// only node of a cluster that has the backup's state, keys and hosts. The old nodes count as removed.
// It deletes nothing until an admin confirms it.
func Restore(dataDir string, file io.Reader) (client.Backup, error) {
	return RestoreWith(dataDir, file, RestoreOptions{})
}

// RestoreWith is Restore for a backup that holds secrets, whose key is not in the data directory.
func RestoreWith(dataDir string, file io.Reader, opts RestoreOptions) (client.Backup, error) {
	if _, err := os.Stat(raftDir(dataDir)); err == nil {
		return client.Backup{}, fmt.Errorf("%s holds a cluster already; restore into an empty directory", dataDir)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return client.Backup{}, err
	}
	header, store, err := readBackup(file)
	if err != nil {
		return client.Backup{}, err
	}
	view, now := store.View(), time.Now().UTC()
	restored := client.Backup{ID: header.ID, CreatedAt: header.CreatedAt}
	for old := range view.Members().Nodes() {
		err = errors.Join(err, store.Apply(state.RemoveMember{ID: old.ID, At: now}))
	}
	for b := range view.Backups() {
		// Another backup may have been deleted since, and collection stops at a capture that is missing.
		if b.ID == header.ID {
			restored.Captures = len(b.Captures)
		} else {
			err = errors.Join(err, store.Apply(state.DeleteBackup{ID: b.ID}))
		}
	}
	cluster, _ := view.Cluster()
	term := restoredTerm(header, cluster.CreatedAt, now)
	if term >= maxTerm {
		return restored, fmt.Errorf("the clock says %s, which is too long after the backup of %s", now.Format(time.RFC3339), header.CreatedAt.Format(time.RFC3339))
	}
	err = errors.Join(err, store.Apply(state.BeginRestore{Collector: ids.NewToken(), Term: term}))
	if err == nil {
		err = restoreKey(dataDir, store, opts)
	}
	if err != nil {
		return restored, err
	}
	return restored, consensus.Seed(raftDir(dataDir), store.View(), term)
}

// maxTerm leaves room for further elections in the 24 bits that an epoch has for its term.
const maxTerm = 1<<24 - 1<<16

// restoredTerm is above every term that the cluster can have reached since the backup, and so is every
// epoch made from it. Nothing that survives records that term, so it is bounded by time: no cluster
// keeps up an election every 30 seconds. Counting from the cluster's creation too puts the term
// above that of an earlier restore, from whichever backup.
func restoredTerm(header backupHeader, clusterCreated, now time.Time) uint64 {
	elections := func(since time.Time) uint64 { return uint64(max(now.Sub(since), 0) / (30 * time.Second)) }
	return max(header.Term+256+elections(header.CreatedAt), 4096+elections(clusterCreated))
}

func readBackup(file io.Reader) (header backupHeader, _ *state.Store, _ error) {
	packed, err := gzip.NewReader(file)
	if err != nil {
		return header, nil, fmt.Errorf("the file is not a backup of Warren: %w", err)
	}
	r := bufio.NewReaderSize(packed, 256<<10)
	if line, _ := r.ReadSlice('\n'); json.Unmarshal(line, &header) != nil || header.Format != backupFormat {
		return header, nil, errors.New("the file is not a backup of Warren, or its beginning is damaged")
	}
	if header.Version != backupVersion {
		return header, nil, fmt.Errorf("the backup has format version %d, and this release reads %d", header.Version, backupVersion)
	}
	store := state.NewStore()
	if err = store.Restore(r); err == nil {
		_, err = io.Copy(io.Discard, r) // the checksum comes last
	}
	if _, ok := store.View().Cluster(); err == nil && !ok {
		err = errors.New("it holds no cluster")
	}
	if err != nil {
		return header, nil, fmt.Errorf("the backup cannot be read: %w", err)
	}
	return header, store, nil
}
