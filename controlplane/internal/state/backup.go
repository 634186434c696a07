package state

import (
	"iter"
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// MaxBackups bounds the backups that are kept at once. Changing it changes what a stored log means.
const MaxBackups = 64

// Backup keeps in the store what a backup's file refers to.
type Backup struct {
	ID   string `json:"id"`
	Team string `json:"team"`
	// Captures are those that were durable when it was made. Their records may be gone.
	Captures  []string  `json:"captures,omitempty"`
	CreatedAt time.Time `json:"created_at"`
}

var backups = table[Backup]{name: "backup", id: func(b *Backup) string { return b.ID }}

// Backups yields all backups.
func (v View) Backups() iter.Seq[Backup] { return backups.under(v.txn, byID, "") }

// AddBackup protects every capture that is durable now, until DeleteBackup.
type AddBackup struct {
	ID string    `json:"id"`
	At time.Time `json:"at"`
}

func (c AddBackup) apply(tx *tx) error {
	if len(slices.Collect(tx.view().Backups())) >= MaxBackups {
		return rpc.Errorf(rpc.Conflict, "the cluster keeps its limit of %d backups; delete one first", MaxBackups)
	}
	b := Backup{ID: c.ID, Team: SystemTeam, CreatedAt: c.At}
	for capture := range tx.view().Captures() {
		if capture.Durable() {
			b.Captures = append(b.Captures, capture.ID)
		}
	}
	slices.Sort(b.Captures) // collection searches it
	backups.put(tx.txn, b)
	return nil
}

// DeleteBackup leaves to collection what only the backup kept.
type DeleteBackup struct {
	ID string `json:"id"`
}

func (c DeleteBackup) apply(tx *tx) error {
	b, ok := backups.first(tx.txn, byID, c.ID)
	if !ok {
		return notFound("backup", c.ID)
	}
	backups.delete(tx.txn, b)
	return nil
}
