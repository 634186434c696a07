package state

import (
	"encoding/json"
	"iter"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tidwall/btree"
)

const (
	byID = "id"
	// asPrefix, after the name of an index, matches the keys that begin with the one given.
	asPrefix = "_prefix"
	// degree is small because each command copies the nodes on the paths that it changes.
	degree = 6
)

// txn is one version of the state: a copy-on-write tree for each index of each table. The tree of
// IDs holds the records by ID, and any other by their key, a NUL and their ID. Only the command that
// makes a version writes to it.
type txn struct {
	trees map[indexName]*btree.Map[string, any]
	// owned lists the trees that no other version and no iteration has.
	owned []indexName
	// reads, unless it is nil, counts the records that are read from this version and later ones.
	reads *atomic.Int64
}

type indexName struct{ table, index string }

func newTxn() *txn { return &txn{trees: map[indexName]*btree.Map[string, any]{}} }

// next begins the version after t.
func (t *txn) next() *txn { return &txn{trees: maps.Clone(t.trees), reads: t.reads} }

// seal ends the writing, after which any goroutine may read.
func (t *txn) seal() *txn {
	t.owned = nil
	return t
}

func (t *txn) writable(name indexName) *btree.Map[string, any] {
	tree := t.trees[name]
	if slices.Contains(t.owned, name) {
		return tree
	}
	if tree == nil {
		tree = btree.NewMap[string, any](degree)
	} else {
		tree = tree.Copy()
	}
	t.trees[name], t.owned = tree, append(t.owned, name)
	return tree
}

// keep returns a tree that later writes leave as it is.
func (t *txn) keep(name indexName) *btree.Map[string, any] {
	if i := slices.Index(t.owned, name); i >= 0 {
		t.owned = slices.Delete(t.owned, i, i+1)
	}
	return t.trees[name]
}

// table is the records of one type. Stored records are replaced, never edited, and that goes for
// the maps and slices inside the copies that it hands out.
type table[T any] struct {
	name string
	id   func(*T) string
	// indexes give a record's keys. An empty key is left out.
	indexes map[string]func(*T) []string
}

// anyTable is what snapshots need of a table.
type anyTable interface {
	tableName() string
	dump(txn *txn) iter.Seq[any]
	// loader reads the table's records. finish follows the last.
	loader(tx *tx) (load func(json.RawMessage) error, finish func())
}

func cast[T any](obj any) *T {
	v, _ := obj.(*T)
	return v
}

// read is cast for a record that a search has found.
func read[T any](txn *txn, obj any) *T {
	if txn.reads != nil {
		txn.reads.Add(1)
	}
	return cast[T](obj)
}

// keyIf returns one key made of the parts, if the record belongs in the index.
func keyIf(ok bool, parts ...string) []string {
	if !ok {
		return nil
	}
	return []string{key(parts...)}
}

func key(parts ...string) string { return strings.Join(parts, "/") }

// timeKey sorts as the time does.
func timeKey(t time.Time) string { return t.UTC().Format("20060102150405.000000000") }

func (t table[T]) tableName() string { return t.name }

// search says in which tree a key's records are, and what their entries there begin with or, if
// exact, are.
func (t table[T]) search(index, key string) (name indexName, start string, exact bool) {
	index, isPrefix := strings.CutSuffix(index, asPrefix)
	if index != byID && t.indexes[index] == nil {
		panic("table " + t.name + " has no index " + index)
	}
	if !isPrefix && index != byID {
		key += "\x00"
	}
	return indexName{t.name, index}, key, !isPrefix && index == byID
}

func (t table[T]) find(txn *txn, index, key string) (record *T) {
	name, start, exact := t.search(index, key)
	if tree := txn.trees[name]; tree != nil {
		tree.Ascend(start, func(k string, obj any) bool {
			if k == start || !exact && strings.HasPrefix(k, start) {
				record = read[T](txn, obj)
			}
			return false
		})
	}
	return record
}

func (t table[T]) first(txn *txn, index, key string) (record T, ok bool) {
	if found := t.find(txn, index, key); found != nil {
		return *found, true
	}
	return record, false
}

func (t table[T]) has(txn *txn, index, key string) bool { return t.find(txn, index, key) != nil }

// where yields the records with the key, by ID, as they are when it begins.
func (t table[T]) where(txn *txn, index, key string) iter.Seq[T] {
	name, start, exact := t.search(index, key)
	return func(yield func(T) bool) {
		if tree := txn.keep(name); tree != nil {
			tree.Ascend(start, func(k string, obj any) bool {
				return (k == start || !exact && strings.HasPrefix(k, start)) && yield(*read[T](txn, obj))
			})
		}
	}
}

// under yields the records whose key begins with the prefix, in the order of the index.
func (t table[T]) under(txn *txn, index, prefix string) iter.Seq[T] {
	return t.where(txn, index+asPrefix, prefix)
}

// from yields the records from the key to either end of the index.
func (t table[T]) from(txn *txn, index, key string, ascending bool) iter.Seq[T] {
	name, start, _ := t.search(index, key)
	return func(yield func(T) bool) {
		each := func(_ string, obj any) bool { return yield(*read[T](txn, obj)) }
		if tree := txn.keep(name); tree != nil && ascending {
			tree.Ascend(start, each)
		} else if tree != nil {
			tree.Descend(start, each)
		}
	}
}

func (t table[T]) put(txn *txn, record T) {
	id := t.id(&record)
	old, _ := txn.writable(indexName{t.name, byID}).Set(id, &record)
	t.reindex(txn, id, cast[T](old), &record)
}

func (t table[T]) delete(txn *txn, record T) {
	id := t.id(&record)
	old, _ := txn.writable(indexName{t.name, byID}).Delete(id)
	t.reindex(txn, id, cast[T](old), nil)
}

// reindex replaces the entries of one record by those of the other. Either can be nil.
func (t table[T]) reindex(txn *txn, id string, old, record *T) {
	for index, keysOf := range t.indexes {
		var before, after []string
		if old != nil {
			before = keysOf(old)
		}
		if record != nil {
			after = keysOf(record)
		}
		for _, k := range before {
			if k != "" && !slices.Contains(after, k) {
				txn.writable(indexName{t.name, index}).Delete(k + "\x00" + id)
			}
		}
		for _, k := range after {
			if k != "" {
				txn.writable(indexName{t.name, index}).Set(k+"\x00"+id, record)
			}
		}
	}
}

func (t table[T]) dump(txn *txn) iter.Seq[any] {
	return func(yield func(any) bool) {
		for record := range t.under(txn, byID, "") {
			if !yield(record) {
				return
			}
		}
	}
}

func (t table[T]) loader(tx *tx) (load func(json.RawMessage) error, finish func()) {
	return func(data json.RawMessage) error {
		var record T
		if err := json.Unmarshal(data, &record); err != nil {
			return err
		}
		t.put(tx.txn, record)
		return nil
	}, func() {}
}
