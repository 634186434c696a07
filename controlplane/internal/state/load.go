package state

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"iter"

	"github.com/warren-vm/warren/controlplane/internal/state/packed"
)

// This file passes the tables' records to a snapshot, and takes them from one.

// anyTable is what snapshots need of a table.
type anyTable interface {
	tableName() string
	// dump yields each record, which is valid until the next.
	dump(txn *txn) iter.Seq[any]
	// loader reads the table's records. finish follows the last.
	loader(tx *tx) (load func(json.RawMessage) error, finish func())
}

func (t table[T]) tableName() string { return t.name }

func (t table[T]) dump(txn *txn) iter.Seq[any] {
	return func(yield func(any) bool) {
		var record T
		for record = range t.under(txn, byID, "") {
			if !yield(&record) {
				return
			}
		}
	}
}

func (t table[T]) loader(tx *tx) (load func(json.RawMessage) error, finish func()) {
	add, finish := t.filler(tx)
	return reading(add), finish
}

// reading returns a loader that passes each record to add, for the time of the call.
func reading[T any](add func(*T) error) func(json.RawMessage) error {
	read, record := packed.JSONReader[T](), new(T)
	return func(data json.RawMessage) error {
		*record = *new(T)
		if err := read(data, record); err != nil {
			return err
		}
		return add(record)
	}
}

// filler adds records to a table. If it has a codec and is empty, its trees are built from the leaves up,
// as far as the records come by ID.
func (t table[T]) filler(tx *tx) (add func(*T) error, finish func()) {
	txn := tx.txn
	if t.codec == nil || t.has(txn, byID+asPrefix, "") {
		return func(record *T) error { t.put(txn, *record); return nil }, func() {}
	}
	type index struct {
		name    string
		keysOf  func(*T) []string
		entries packed.Sorter
	}
	var indexes []*index
	for name, keysOf := range t.indexes {
		indexes = append(indexes, &index{name: name, keysOf: keysOf})
	}
	var late []T
	b := t.builder(tx, byID)
	add = func(record *T) error {
		id := t.id(record)
		if !b.Add(t.codec.Pack(id, record)) {
			late = append(late, *record)
			return nil
		}
		for _, x := range indexes {
			for _, k := range x.keysOf(record) {
				if k != "" {
					x.entries.Add(k + "\x00" + id)
				}
			}
		}
		return nil
	}
	return add, func() {
		txn.write(indexName{t.name, byID}, b.Tree())
		for _, x := range indexes {
			b := t.builder(tx, x.name)
			for k := range x.entries.Drain() {
				b.Add(packed.Entry{Key: k})
			}
			txn.write(indexName{t.name, x.name}, b.Tree())
		}
		for _, record := range late {
			t.put(txn, record)
		}
	}
}

// builder shares memory with the state that the snapshot replaces, which is in use until the end. A
// follower that is sent a snapshot would otherwise need room for both.
func (t table[T]) builder(tx *tx, index string) *packed.Builder {
	return packed.Like(t.tree(tx.replaces, index))
}

// sandboxTable is the sandboxes as a snapshot has them. Large settings are written once, however many
// sandboxes have them, as the children of a fork do.
type sandboxTable struct{}

type storedSandbox struct {
	Sandbox
	// SettingsOf is an earlier sandbox of the snapshot, whose Settings this one has and leaves out.
	SettingsOf string `json:"settings_of,omitempty"`
	// SharesSettings says that later sandboxes may name this one.
	SharesSettings bool `json:"shares_settings,omitempty"`
}

func (sandboxTable) tableName() string { return sandboxes.name }

func (sandboxTable) dump(txn *txn) iter.Seq[any] {
	return func(yield func(any) bool) {
		var stored storedSandbox
		first := map[[sha256.Size]byte]string{}
		for e := range sandboxes.tree(txn, byID).Ascend("") {
			// A record whose maps and slices are all small has no Extra.
			if stored = (storedSandbox{Sandbox: sandboxes.codec.Unpack(e)}); e.Extra != nil {
				settings, _ := json.Marshal(stored.Settings) // if this fails, so does the record's line
				if sum := sha256.Sum256(settings); first[sum] != "" {
					stored.SettingsOf, stored.Settings = first[sum], Settings{}
				} else {
					first[sum], stored.SharesSettings = e.Key, true
				}
			}
			if !yield(&stored) {
				return
			}
		}
	}
}

func (sandboxTable) loader(tx *tx) (load func(json.RawMessage) error, finish func()) {
	add, finish := sandboxes.filler(tx)
	shared := map[string]*Settings{}
	return reading(func(stored *storedSandbox) error {
		if stored.SharesSettings {
			shared[stored.ID] = new(stored.Settings)
		} else if settings := shared[stored.SettingsOf]; settings != nil {
			stored.Settings = *settings
		} else if stored.SettingsOf != "" {
			return fmt.Errorf("%q has the settings of %q, which are not there", stored.ID, stored.SettingsOf)
		}
		return add(&stored.Sandbox)
	}), finish
}
