package state

import (
	"iter"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state/packed"
)

const (
	byID = "id"
	// asPrefix, after the name of an index, matches the keys that begin with the one given.
	asPrefix = "_prefix"
)

// txn is one version of the state: a tree for each index of each table. The tree of IDs holds the
// records by ID, and any other by their key, a NUL and their ID. Only the command that makes a version
// writes to it.
type txn struct {
	trees  map[indexName]packed.Tree
	sealed bool
	// reads, unless it is nil, counts the records that are read from this version and later ones.
	reads *atomic.Int64
}

type indexName struct{ table, index string }

func newTxn() *txn { return &txn{trees: map[indexName]packed.Tree{}} }

// next begins the version after t.
func (t *txn) next() *txn { return &txn{trees: maps.Clone(t.trees), reads: t.reads} }

// seal ends the writing, after which any goroutine may read.
func (t *txn) seal() *txn {
	t.sealed = true
	return t
}

func (t *txn) write(name indexName, tree packed.Tree) {
	if t.sealed {
		panic("a write to table " + name.table + " outside a command")
	}
	t.trees[name] = tree
}

func (t *txn) countRead() {
	if t.reads != nil {
		t.reads.Add(1)
	}
}

// table is the records of one type. Stored records are replaced, never edited, and that goes for
// the maps and slices inside the copies that it hands out.
type table[T any] struct {
	name string
	id   func(*T) string
	// indexes give a record's keys. An empty key is left out.
	indexes map[string]func(*T) []string
	// codec is for a table that can have millions of records, whose IDs have no NUL. Each read then
	// unpacks a record. Without it, the entries of all the table's trees point to the records.
	codec codec[T]
}

type codec[T any] interface {
	Pack(id string, record *T) packed.Entry
	Unpack(packed.Entry) T
}

// keyIf returns one key made of the parts, if the record belongs in the index.
func keyIf(ok bool, parts ...string) []string {
	if !ok {
		return nil
	}
	return []string{key(parts...)}
}

func key(parts ...string) string { return strings.Join(parts, "/") }

// timeKey sorts as the time does. It is the date and time in digits, a dot and the nanoseconds.
func timeKey(t time.Time) string {
	// Only this layout has a fast path in package time.
	text := t.UTC().AppendFormat(make([]byte, 0, 40), time.RFC3339)
	text = slices.DeleteFunc(text, func(c byte) bool { return c < '0' || c > '9' })
	text = append(text, ".000000000"...)
	for i, n := len(text)-1, t.Nanosecond(); n > 0; i, n = i-1, n/10 {
		text[i] += byte(n % 10)
	}
	return string(text)
}

func (t table[T]) tree(txn *txn, index string) packed.Tree {
	if index != byID && t.indexes[index] == nil {
		panic("table " + t.name + " has no index " + index)
	}
	return txn.trees[indexName{t.name, index}]
}

// splitEntry returns the parts of an entry's key in an index of a table that has a codec.
func splitEntry(e packed.Entry) (key, id string) {
	at := strings.LastIndexByte(e.Key, 0)
	return e.Key[:at], e.Key[at+1:]
}

// record returns the record of an entry of the index. records is the tree of IDs.
func (t table[T]) record(records packed.Tree, index string, e packed.Entry) T {
	if t.codec == nil {
		record, _ := e.Extra.(*T)
		return *record
	}
	if index != byID {
		_, id := splitEntry(e)
		e, _ = records.Get(id)
	}
	return t.codec.Unpack(e)
}

// find returns the first entry with the key, and the index without asPrefix.
func (t table[T]) find(txn *txn, index, key string) (found packed.Entry, _ string, ok bool) {
	index, isPrefix := strings.CutSuffix(index, asPrefix)
	if index == byID && !isPrefix {
		found, ok = t.tree(txn, byID).Get(key)
	} else {
		if !isPrefix {
			key += "\x00"
		}
		for e := range t.tree(txn, index).Under(key) {
			found, ok = e, true
			break
		}
	}
	if ok {
		txn.countRead()
	}
	return found, index, ok
}

func (t table[T]) first(txn *txn, index, key string) (record T, ok bool) {
	if e, index, ok := t.find(txn, index, key); ok {
		return t.record(t.tree(txn, byID), index, e), true
	}
	return record, false
}

func (t table[T]) has(txn *txn, index, key string) bool {
	_, _, ok := t.find(txn, index, key)
	return ok
}

// each yields the records of the entries that pick takes from the index, as they are when it begins.
func (t table[T]) each(txn *txn, index string, pick func(packed.Tree) iter.Seq[packed.Entry]) iter.Seq[T] {
	return func(yield func(T) bool) {
		records := t.tree(txn, byID)
		for e := range pick(t.tree(txn, index)) {
			if txn.countRead(); !yield(t.record(records, index, e)) {
				return
			}
		}
	}
}

// where yields the records with the key in an index other than byID, by ID.
func (t table[T]) where(txn *txn, index, key string) iter.Seq[T] {
	return t.under(txn, index, key+"\x00")
}

// under yields the records whose key begins with the prefix, in the order of the index.
func (t table[T]) under(txn *txn, index, prefix string) iter.Seq[T] {
	return t.each(txn, index, func(tree packed.Tree) iter.Seq[packed.Entry] { return tree.Under(prefix) })
}

// from yields the records from the key to either end of the index.
func (t table[T]) from(txn *txn, index, key string, ascending bool) iter.Seq[T] {
	if index != byID {
		key += "\x00"
	}
	return t.each(txn, index, func(tree packed.Tree) iter.Seq[packed.Entry] {
		if ascending {
			return tree.Ascend(key)
		}
		return tree.Descend(key)
	})
}

// changes yields each record that differs between two versions, as it was and as it is. One that does
// not exist is zero.
func (t table[T]) changes(before, after *txn) iter.Seq2[T, T] {
	return func(yield func(was, is T) bool) {
		for id := range packed.Changes(t.tree(before, byID), t.tree(after, byID)) {
			was, _ := t.first(before, byID, id)
			if is, _ := t.first(after, byID, id); !yield(was, is) {
				return
			}
		}
	}
}

func (t table[T]) put(txn *txn, record T) {
	e := packed.Entry{Key: t.id(&record), Extra: &record}
	if t.codec != nil {
		e = t.codec.Pack(e.Key, &record)
	}
	records, old, replaced := t.tree(txn, byID).Set(e)
	txn.write(indexName{t.name, byID}, records)
	t.reindex(txn, e.Key, t.previous(old, replaced), &record)
}

func (t table[T]) delete(txn *txn, record T) {
	if records, old, found := t.tree(txn, byID).Delete(t.id(&record)); found {
		txn.write(indexName{t.name, byID}, records)
		t.reindex(txn, old.Key, t.previous(old, true), nil)
	}
}

// previous returns the record that a write has replaced, if reindex needs one.
func (t table[T]) previous(old packed.Entry, existed bool) *T {
	if !existed || len(t.indexes) == 0 {
		return nil
	}
	return new(t.record(packed.Tree{}, byID, old))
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
		name := indexName{t.name, index}
		for _, k := range before {
			if k != "" && !slices.Contains(after, k) {
				tree, _, _ := txn.trees[name].Delete(k + "\x00" + id)
				txn.write(name, tree)
			}
		}
		for _, k := range after {
			if k == "" || t.codec != nil && slices.Contains(before, k) {
				continue
			}
			e := packed.Entry{Key: k + "\x00" + id}
			if t.codec == nil {
				e.Extra = record
			}
			tree, _, _ := txn.trees[name].Set(e)
			txn.write(name, tree)
		}
	}
}
