package bench

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hashicorp/raft"
)

// This file adds copies of records to a Raft snapshot. It knows the control plane only by that file's
// format, which is versioned: a line of JSON for each record, by table and then by ID.

// change replaces a value of a model with the one that a copy has.
type change struct {
	old    string
	append func(to []byte, i int) []byte
}

// model is a snapshot's line, cut where its copies differ. It has one more part than it has changes.
type model struct {
	table, storedID string
	parts           [][]byte
	// changes begins with that of the ID.
	changes []change
}

// newModels applies the same changes to records that refer to each other.
func newModels(changes []change, records ...storedRecord) (models []*model) {
	// A capture's ID holds its sandbox's, and one Unix time can begin with another.
	slices.SortStableFunc(changes, func(a, b change) int { return len(b.old) - len(a.old) })
	for _, r := range records {
		m, rest := &model{table: r.table, storedID: cmp.Or(r.ID, r.Key)}, r.line
		for at := 0; at < len(rest); at++ {
			if i := slices.IndexFunc(changes, func(c change) bool { return c.old != "" && bytes.HasPrefix(rest[at:], []byte(c.old)) }); i >= 0 {
				m.parts, m.changes = append(m.parts, rest[:at]), append(m.changes, changes[i])
				rest, at = rest[at+len(changes[i].old):], -1
			}
		}
		m.parts = append(m.parts, rest)
		models = append(models, m)
	}
	return models
}

func (m *model) appendCopy(to []byte, i int) []byte {
	for at, c := range m.changes {
		to = c.append(append(to, m.parts[at]...), i)
	}
	return append(to, m.parts[len(m.changes)]...)
}

// copySet holds the copies that are to be written, by table.
type copySet map[string][]recordCopy

type recordCopy struct {
	id     string
	model  *model
	number int
}

// add adds each model's copies with the numbers from first up to, but without, end.
func (set copySet) add(models []*model, first, end int) {
	var id []byte
	for _, m := range models {
		copies := slices.Grow(set[m.table], max(0, end-first))
		for i := first; i < end; i++ {
			id = m.changes[0].append(id[:0], i)
			copies = append(copies, recordCopy{string(id), m, i})
		}
		set[m.table] = copies
	}
}

// tableOf is empty for a snapshot's first and last lines.
func tableOf(line []byte) string { return quoted(line, `{"table":"`) }

// idOf returns the value of a record's first field.
func idOf(line []byte) string {
	_, record, _ := bytes.Cut(line, []byte(`"record":`))
	return quoted(record, `":"`)
}

// quoted returns the text from the first occurrence of after until the next quotation mark.
func quoted(text []byte, after string) string {
	_, rest, _ := bytes.Cut(text, []byte(after))
	value, _, _ := bytes.Cut(rest, []byte(`"`))
	return string(value)
}

// merge writes the snapshot with the copies in their places. It empties the set.
func (set copySet) merge(to io.Writer, snapshot []byte) error {
	w := bufio.NewWriterSize(to, 1<<20)
	var table string
	var left []recordCopy
	for line := range bytes.Lines(snapshot) {
		writeWhile := func(more func() bool) {
			for ; len(left) > 0 && more(); left = left[1:] {
				_, _ = w.Write(left[0].model.appendCopy(w.AvailableBuffer(), left[0].number)) // Flush returns the first error
			}
		}
		if next := tableOf(line); next != table {
			writeWhile(func() bool { return true })
			table, left = next, set[next]
			delete(set, table)
			slices.SortFunc(left, func(a, b recordCopy) int { return strings.Compare(a.id, b.id) })
		}
		id := idOf(line)
		writeWhile(func() bool { return left[0].id < id })
		_, _ = w.Write(line)
	}
	return w.Flush()
}

func raftDirOf(n *nodeProcess) string { return filepath.Join(n.dir, "raft") }

// takeSnapshot has the leader write a Raft snapshot, and reads it.
func (f *fleet) takeSnapshot(ctx context.Context) (*raft.SnapshotMeta, []byte, error) {
	if err := f.nodes.api.Compact(ctx); err != nil {
		return nil, nil, err
	}
	store, err := raft.NewFileSnapshotStore(raftDirOf(f.leader), 1, io.Discard)
	if err != nil {
		return nil, nil, err
	}
	saved, err := store.List()
	if err != nil || len(saved) == 0 {
		return nil, nil, cmp.Or(err, errors.New("the leader has written no Raft snapshot"))
	}
	meta, r, err := store.Open(saved[0].ID)
	if err != nil {
		return nil, nil, err
	}
	defer r.Close()
	snapshot, err := io.ReadAll(r)
	return meta, snapshot, err
}

// writeSnapshot makes dir a Raft directory that has only the snapshot, with the copies. It returns the snapshot's size.
func writeSnapshot(dir string, meta *raft.SnapshotMeta, snapshot []byte, copies copySet) (int64, error) {
	store, err := raft.NewFileSnapshotStore(dir, 1, io.Discard)
	if err != nil {
		return 0, err
	}
	_, transport := raft.NewInmemTransport("")
	sink, err := store.Create(meta.Version, meta.Index, meta.Term, meta.Configuration, meta.ConfigurationIndex, transport)
	if err != nil {
		return 0, err
	}
	if err := copies.merge(sink, snapshot); err != nil {
		return 0, errors.Join(err, sink.Cancel())
	}
	if err := sink.Close(); err != nil {
		return 0, err
	}
	saved, err := store.List()
	if err != nil || len(saved) == 0 {
		return 0, cmp.Or(err, fmt.Errorf("%s has no snapshot", dir))
	}
	return saved[0].Size, nil
}

// installSnapshot gives stopped nodes the snapshot that writeSnapshot has left in dir, in place of their own.
// They share its files. Then it removes dir.
func installSnapshot(dir string, nodes []*nodeProcess) error {
	files, err := filepath.Glob(filepath.Join(dir, "snapshots", "*", "*"))
	for _, n := range nodes {
		err = errors.Join(err, os.RemoveAll(filepath.Join(raftDirOf(n), "snapshots")))
		for _, file := range files {
			link := raftDirOf(n) + strings.TrimPrefix(file, dir)
			err = errors.Join(err, os.MkdirAll(filepath.Dir(link), 0o700), os.Link(file, link))
		}
	}
	return errors.Join(err, os.RemoveAll(dir))
}
