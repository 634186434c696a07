package state

import (
	"encoding/json"
	"iter"
	"strings"
	"time"

	"github.com/hashicorp/go-memdb"
)

const byID = "id"

// table gives go-memdb's tables a type. Stored records are replaced, never edited, and that goes
// for the maps and slices inside the copies that it hands out.
type table[T any] struct {
	name string
	id   func(*T) string
	// indexes give a record's keys. An empty key is left out.
	indexes map[string]func(*T) []string
}

// anyTable is what the schema and snapshots need of a table.
type anyTable interface {
	schema() *memdb.TableSchema
	tableName() string
	dump(txn *memdb.Txn) iter.Seq[any]
	// loader reads the table's records. finish follows the last.
	loader(tx *tx) (load func(json.RawMessage) error, finish func())
}

// keyIndex terminates each key, so that none is a prefix of another.
type keyIndex struct{}

func (keyIndex) FromArgs(args ...any) ([]byte, error) {
	key, _ := args[0].(string)
	return append(append(make([]byte, 0, len(key)+1), key...), 0), nil
}

func (keyIndex) PrefixFromArgs(args ...any) ([]byte, error) {
	prefix, _ := args[0].(string)
	return []byte(prefix), nil
}

type idIndex[T any] struct {
	keyIndex
	id func(*T) string
}

func (x idIndex[T]) FromObject(obj any) (bool, []byte, error) {
	return true, []byte(x.id(cast[T](obj)) + "\x00"), nil
}

type multiIndex[T any] struct {
	keyIndex
	keys func(*T) []string
}

func (x multiIndex[T]) FromObject(obj any) (bool, [][]byte, error) {
	var keys [][]byte
	for _, k := range x.keys(cast[T](obj)) {
		if k != "" {
			keys = append(keys, []byte(k+"\x00"))
		}
	}
	return len(keys) > 0, keys, nil
}

func cast[T any](obj any) *T {
	v, _ := obj.(*T)
	return v
}

// must unwraps a result of go-memdb, which fails only on a table or index that is not in the schema.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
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

func (t table[T]) schema() *memdb.TableSchema {
	s := &memdb.TableSchema{Name: t.name, Indexes: map[string]*memdb.IndexSchema{
		byID: {Name: byID, Unique: true, Indexer: idIndex[T]{id: t.id}},
	}}
	for name, keys := range t.indexes {
		s.Indexes[name] = &memdb.IndexSchema{Name: name, AllowMissing: true, Indexer: multiIndex[T]{keys: keys}}
	}
	return s
}

func (t table[T]) first(txn *memdb.Txn, index, key string) (record T, ok bool) {
	if obj := must(txn.First(t.name, index, key)); obj != nil {
		return *cast[T](obj), true
	}
	return record, false
}

func (t table[T]) has(txn *memdb.Txn, index, key string) bool {
	return must(txn.First(t.name, index, key)) != nil
}

// where yields the records with the key, by ID. Collect them before writing to the table.
func (t table[T]) where(txn *memdb.Txn, index, key string) iter.Seq[T] {
	return records[T](func() (memdb.ResultIterator, error) { return txn.Get(t.name, index, key) })
}

// under yields the records whose key begins with the prefix, in the order of the index.
func (t table[T]) under(txn *memdb.Txn, index, prefix string) iter.Seq[T] {
	return t.where(txn, index+"_prefix", prefix)
}

// from yields the records from the key to either end of the index.
func (t table[T]) from(txn *memdb.Txn, index, key string, ascending bool) iter.Seq[T] {
	return records[T](func() (memdb.ResultIterator, error) {
		if ascending {
			return txn.LowerBound(t.name, index, key)
		}
		return txn.ReverseLowerBound(t.name, index, key)
	})
}

func records[T any](open func() (memdb.ResultIterator, error)) iter.Seq[T] {
	return func(yield func(T) bool) {
		it := must(open())
		for obj := it.Next(); obj != nil; obj = it.Next() {
			if !yield(*cast[T](obj)) {
				return
			}
		}
	}
}

func (t table[T]) put(txn *memdb.Txn, record T) { must(0, txn.Insert(t.name, &record)) }

func (t table[T]) delete(txn *memdb.Txn, record T) { must(0, txn.Delete(t.name, &record)) }

func (t table[T]) dump(txn *memdb.Txn) iter.Seq[any] {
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
